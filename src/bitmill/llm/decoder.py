"""One transformer decoder for every architecture, as plans of native steps."""

import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from bitmill.kernels import attention, embedding, linear, pages, rowwise
from bitmill.kernels.embedding import Token
from bitmill.kernels.routing import Router
from bitmill.llm.checkpoint import Progress
from bitmill.llm.config import Config
from bitmill.llm.kv_cache import KvCache, page_layout
from bitmill.llm.parts import Parts
from bitmill.runtime.plan import Argument, Buffer, Plan, Steps

Floats = NDArray[np.float32]

_ROWS_AT_ONCE = 512


class Decoder:
    def __init__(self, config: Config, parts: Parts, progress: Progress) -> None:
        self.config = config
        graph = _Graph(config, parts)
        table = parts.matrix("embedding", config.vocabulary, config.width, is_table=True)
        stages: list[Steps] = [[(embedding.step(table, config.embedding_scale), [graph.tokens, graph.hidden])]]
        for layer in range(config.layers):
            stages.append(graph.attention(layer) + graph.feed_forward(layer))
            progress("Loading", layer + 1, config.layers)
        if config.tied:
            parts.discard("head")
        head = table if config.tied else parts.matrix("head", config.vocabulary, config.width, is_table=True)
        normed = graph.buffer("normed", config.width)
        final_norm = rowwise.norm_step(parts.vector("norm", config.width) * config.logit_scale, config.epsilon)
        output: Steps = [(final_norm, [graph.hidden, normed]), (linear.step(head), [normed, graph.logits])]
        parts.require_all_used()

        self.nbytes, self.bits_per_weight = parts.nbytes, 8 * parts.nbytes / parts.weights
        # Many rows go a layer at a time, which leaves room for Ctrl-C. One token is one native call.
        self._stages, self._output = list(map(Plan, stages)), Plan(output)
        self._whole = Plan([step for stage in (*stages, output) for step in stage])

    def hidden_states(self, ids: Sequence[int], cache: KvCache) -> Floats:
        """Appends the tokens to the cache, and returns what the last layer makes of each."""
        hidden = np.empty((len(ids), self.config.width), np.float32)
        for first in range(0, len(ids), _ROWS_AT_ONCE):
            part = ids[first : first + _ROWS_AT_ONCE]
            tokens = self._place(part, cache)
            for stage in self._stages:
                stage(len(part), hidden[first:], tokens, cache.addresses)
            cache.ids += part
        return hidden

    def logits(self, hidden: Floats) -> Floats:
        logits = np.empty((len(hidden), self.config.vocabulary), np.float32)
        self._output(len(hidden), np.ascontiguousarray(hidden), d=logits)
        return logits

    def next_logits(self, ids: Sequence[int], cache: KvCache) -> Floats:
        """Appends the tokens to the cache, and returns the logits of the one to follow."""
        if len(ids) > 1:
            for first in range(0, len(ids), _ROWS_AT_ONCE):
                last = self.hidden_states(ids[first : first + _ROWS_AT_ONCE], cache)[-1:]
            return self.logits(last).ravel()
        logits, tokens = np.empty(self.config.vocabulary, np.float32), self._place(ids, cache)
        self._whole(1, np.empty(self.config.width, np.float32), tokens, cache.addresses, logits)
        cache.ids += ids
        return logits

    def _place(self, ids: Sequence[int], cache: KvCache) -> NDArray[np.int64]:
        """Each token's id and position."""
        assert 0 <= min(ids) <= max(ids) < self.config.vocabulary and len(cache.ids) + len(ids) <= self.config.context
        cache.reserve(len(cache.ids) + len(ids))
        return np.array([(id, position) for position, id in enumerate(ids, len(cache.ids))], np.int64)


class _Graph:
    """Lays out the steps of each block. All layers use the same buffers."""

    def __init__(self, config: Config, parts: Parts) -> None:
        self._config, self._parts = config, parts
        self.hidden, self.tokens = Argument(0, 4 * config.width), Argument(1, Token.size())
        self.pages, self.logits = Argument(2, 0), Argument(3, 4 * config.vocabulary)
        self.buffer = functools.cache(lambda purpose, floats: Buffer(4 * floats))

    def attention(self, layer: int) -> Steps:
        config, parts, architecture = self._config, self._parts, self._config.architecture
        size, layout = config.head_size, page_layout(config)
        lengths = {"q": config.heads * size, "k": config.kv_heads * size, "v": config.kv_heads * size}
        norms = {
            name: parts.vector(f"{layer}.{name}_norm", size if architecture.qk_norm == "head" else lengths[name])
            for name in ("qk" if architecture.qk_norm else "")
        }
        heads = pages.Heads.fill(
            queries=config.heads,
            kv_heads=config.kv_heads,
            head_size=size,
            offset=layout.offset(layer),
            head_bytes=layout.head_bytes,
            window=config.windows[layer],
            scale=config.attention_scale,
            clip=config.clip,
            epsilon=config.epsilon,
            norm_length=size if architecture.qk_norm == "head" else 0,
            query_norm=norms.get("q"),
            key_norm=norms.get("k"),
            sinks=parts.vector(f"{layer}.sinks", config.heads) if architecture.sinks else None,
        )
        projections = [parts.matrix(f"{layer}.{name}", length, config.width) for name, length in lengths.items()]
        qkv, mixed = self.buffer("projected", sum(lengths.values())), self.buffer("inner", lengths["q"])
        return self._residual(
            f"{layer}.attention_norm",
            [
                (linear.step(*projections), [self._normed, qkv]),
                (pages.step(heads), [qkv, self.tokens, self.pages]),
                (attention.step(heads), [qkv, self.tokens, self.pages, mixed]),
                *self._project_back(mixed, f"{layer}.attention_sub_norm", f"{layer}.o"),
            ],
        )

    def feed_forward(self, layer: int) -> Steps:
        block = self._experts(layer) if f"{layer}.router" in self._parts else self._dense(layer)
        return self._residual(f"{layer}.mlp_norm", block)

    def _dense(self, layer: int) -> Steps:
        gate = self._parts.matrix(f"{layer}.gate", None, self._config.width)
        up = self._parts.matrix(f"{layer}.up", gate.outputs, self._config.width)
        both, activated = self.buffer("projected", 2 * gate.outputs), self.buffer("inner", gate.outputs)
        return [
            (linear.step(gate, up), [self._normed, both]),
            (rowwise.gate_step(gate.outputs, self._config.activation), [both, activated]),
            *self._project_back(activated, f"{layer}.mlp_sub_norm", f"{layer}.down"),
        ]

    def _experts(self, layer: int) -> Steps:
        config, k = self._config, self._config.experts_per_token
        mixture = self._parts.mixture(f"{layer}.experts", config.activation)
        if mixture.width != config.width or not 1 <= k <= mixture.experts:
            raise self._parts.refuse(f"layer {layer}'s experts do not fit hidden_size and num_experts_per_tok.")
        router = self._parts.matrix(f"{layer}.router", mixture.experts, config.width)
        scores, chosen, weights = (
            self.buffer("scores", mixture.experts),
            self.buffer("chosen", k),
            self.buffer("weights", k),
        )
        return [
            (linear.step(router), [self._normed, scores]),
            (Router(mixture.experts, k, normalize=config.normalize_routing).step(), [scores, chosen, weights]),
            (mixture.step(k), [self._normed, chosen, weights, self._change]),
        ]

    def _project_back(self, inner: Buffer, sub_norm: str, name: str) -> Steps:
        norm = self._norm(sub_norm, inner, inner) if self._config.architecture.sub_norms else []
        matrix = self._parts.matrix(name, self._config.width, inner.row_bytes // 4)
        return [*norm, (linear.step(matrix), [inner, self._change])]

    def _residual(self, norm: str, block: Steps) -> Steps:
        """hidden += block(norm(hidden))"""
        add = rowwise.residual_step(self._config.width, self._config.residual_scale)
        return [*self._norm(norm, self.hidden, self._normed), *block, (add, [self.hidden, self._change])]

    def _norm(self, name: str, x: Argument | Buffer, out: Buffer) -> Steps:
        return [(rowwise.norm_step(self._parts.vector(name, x.row_bytes // 4), self._config.epsilon), [x, out])]

    @property
    def _normed(self) -> Buffer:
        return self.buffer("normed", self._config.width)

    @property
    def _change(self) -> Buffer:
        return self.buffer("change", self._config.width)
