"""One transformer for every architecture, as lists of native steps."""

import functools

from bitmill.kernels.attention import flash as attention
from bitmill.kernels.attention import pages
from bitmill.kernels.experts.routing import Router
from bitmill.kernels.matmul import linear
from bitmill.kernels.matmul.packed import Packed
from bitmill.kernels.rowwise import embedding
from bitmill.kernels.rowwise import norm as rowwise
from bitmill.kernels.rowwise.embedding import Token
from bitmill.llm.config import Config
from bitmill.llm.kv_cache import page_layout
from bitmill.llm.parts import Parts
from bitmill.runtime.plan import Argument, Buffer, Steps
from bitmill.simd.records import Memory


class Graph:
    """Lays out the steps of each block. All layers use the same buffers."""

    def __init__(self, config: Config, parts: Parts) -> None:
        self._config, self._parts = config, parts
        self.hidden, self.tokens = Argument(0, 4 * config.width), Argument(1, Token.size())
        self.pages, self.logits = Argument(2, 0), Argument(3, 4 * config.vocabulary)
        self.buffer = functools.cache(lambda purpose, floats: Buffer(4 * floats))

    def lookup(self) -> Steps:
        return [(embedding.step(self._table, self._config.embedding_scale), [self.tokens, self.hidden])]

    def layer(self, layer: int) -> Steps:
        attended = self._residual(f"{layer}.attention_norm", self._attention(layer))
        feed_forward = self._experts(layer) if f"{layer}.router" in self._parts else self._dense(layer)
        return attended + self._residual(f"{layer}.mlp_norm", feed_forward)

    def until_cached(self, layer: Steps) -> Steps:
        """The first of a layer's steps, which leave its keys and values in the cache."""
        return layer[: 1 + [self.pages in places for _, places in layer].index(True)]

    def output(self) -> Steps:
        config, parts, x = self._config, self._parts, self._normed
        is_tied = config.may_tie and "head" not in parts
        head = self._table if is_tied else parts.matrix("head", config.vocabulary, config.width, is_table=True)
        norm = rowwise.norm_step(parts.vector("norm", config.width) * config.logit_scale, config.epsilon)
        steps: Steps = [(norm, [self.hidden, x])]
        if "before_head" in parts:
            x = self._change
            steps.append((linear.step(parts.matrix("before_head", config.width, config.width)), [self._normed, x]))
        return [*steps, (linear.step(head), [x, self.logits])]

    @functools.cached_property
    def _table(self) -> Packed:
        return self._parts.matrix("embedding", self._config.vocabulary, self._config.width, is_table=True)

    def heads(self, layer: int) -> Memory:
        """The settings of a layer's `pages` and `attention` steps."""
        config, parts, architecture = self._config, self._parts, self._config.architecture
        size, layout, lengths = config.head_size, page_layout(config), config.projected
        norms = {
            name: parts.vector(f"{layer}.{name}_norm", size if architecture.qk_norm == "head" else lengths[name])
            for name in ("qk" if architecture.qk_norm else "")
        }
        return pages.Heads.fill(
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

    def _attention(self, layer: int) -> Steps:
        config, parts, heads, lengths = self._config, self._parts, self.heads(layer), self._config.projected
        projections = [parts.matrix(f"{layer}.{name}", length, config.width) for name, length in lengths.items()]
        qkv, mixed = self.buffer("projected", sum(lengths.values())), self.buffer("inner", lengths["q"])
        return [
            (linear.step(*projections), [self._normed, qkv]),
            (pages.step(heads), [qkv, self.tokens, self.pages]),
            (attention.step(heads), [qkv, self.tokens, self.pages, mixed]),
            *self._project_back(mixed, f"{layer}.attention_sub_norm", f"{layer}.o"),
        ]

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
        if mixture.hidden_size != config.width or not 1 <= k <= mixture.experts:
            raise self._parts.refuse(f"layer {layer}'s experts do not fit hidden_size and num_experts_per_tok.")
        router = self._parts.matrix(f"{layer}.router", mixture.experts, config.width)
        scores = self.buffer("scores", mixture.experts)
        chosen, weights = self.buffer("chosen", k), self.buffer("weights", k)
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
