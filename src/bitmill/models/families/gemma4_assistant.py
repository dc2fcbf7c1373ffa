"""Gemma 4's drafter: a few narrow layers that attend to their target's own keys and values, and keep none.

It takes a token, and the hidden state that the token was drawn from: first the target's, and then its own. Its head's
clusters are left out, as in llama.cpp, because a shortlist takes their place.
"""

from collections.abc import Collection
from dataclasses import replace

from bitmill.base.config import Config
from bitmill.graph.operations import Rows
from bitmill.graph.recording import Graph
from bitmill.models.edits import Edits
from bitmill.models.families.gemma4 import Gemma4
from bitmill.models.family import MAX_HEADS
from bitmill.models.transformer import FULL, SLIDING

MODEL_TYPES = ("gemma4_assistant", "gemma4_unified_assistant", "gemma4-assistant")  # The last is GGUF's.
_MAX_LAYERS = 16


class Gemma4Assistant(Gemma4):
    """RoPE, the heads' sizes and the windows must be its target's. No setting of a drafter can change an answer."""

    safetensors_outside = Gemma4.safetensors_outside | {
        "embed_tokens": "own_embedding",
        "pre_projection": "merge",
        "post_projection": "unmerge",
    }
    gguf_outside = Gemma4.gguf_outside | {
        "token_embd": "own_embedding",
        r"nextn\.pre_projection": "merge",
        r"nextn\.post_projection": "unmerge",
    }

    def __init__(self, target: Gemma4, target_graph: Graph, own: Config) -> None:
        """`own` is its config.json, or its GGUF file's keys."""
        vars(self).update(vars(target))
        self._target = target
        self._target_graph = target_graph
        if "general.architecture" in own:
            keys = own.within(f"{own.get('general.architecture', str)}.")
            self.hidden_size = keys.count("embedding_length")
            self.queries = keys.count("attention.head_count", maximum=MAX_HEADS)
            self.types = [SLIDING if each else FULL for each in keys.several("attention.sliding_window_pattern", int)]
        else:
            text = own.section("text_config")
            self.hidden_size = text.count("hidden_size")
            self.queries = text.count("num_attention_heads", maximum=MAX_HEADS)
            self.types = text.several("layer_types", str)
        self.layers = len(self.types)
        if not 0 < self.layers <= _MAX_LAYERS or not set(self.types) <= set(target.types):
            raise own.refuse(f"it must list up to {_MAX_LAYERS} layers, each of a type that its target has.")
        self.caching_layers = 0
        self.logit_cap = 0

    def edit(self, edits: Edits) -> None:
        super().edit(edits)
        edits.drop(r"masked_emb.*|rope_freqs.*")
        if "own_embedding" in edits.tensors:
            edits.tensors.setdefault("head", edits.tensors.pop("own_embedding"))

    def mtp_graph(self, tensors: Collection[str]) -> Graph:
        return self._target.recorded(self.mtp_forward, tensors, predicts=True)

    def mtp_forward(self, g: Graph) -> Rows:
        token = self._target.embed(g)
        of_target = g.rms_norm(g.input_hidden_states(), "target_norm")
        own = g.linear(g.rms_norm(g.input_hidden_states(self.hidden_size), "norm"), "unmerge", g.hidden_size)
        h = g.linear(g.concat(token, of_target + own), "merge", self.hidden_size)
        for layer in g.layers(self.layers):
            h = self.block(g, h, layer)
            h = g.scale(h, "scale") if g.has("scale") else h
        return g.linear(g.rms_norm(h, "norm"), "head", self.vocabulary)

    def attention(self, g: Graph, x: Rows, layer: int) -> Rows:
        kind = self.types[layer]
        target = self._target
        heads, rope = (self.heads, self.sliding_rope) if kind == SLIDING else (self.full_heads, self.rope)
        source = max(each for each in range(target.caching_layers) if target.types[each] == kind)
        # Its row is at the last position that the target has computed, and its token stands one further.
        q = g.rope(g.rms_norm(g.linear(x, "q"), "q_norm", group=heads.size), replace(rope, delay=-1))
        return g.attention_on_target(q, self.queries, self._target_graph, source)
