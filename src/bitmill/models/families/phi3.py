"""Phi-3 and Phi-4: Llama's block with fused projections, and RoPE that may be partial or stretched."""

from typing import Any

from bitmill.base.config import Config
from bitmill.graph.operations import Rope, Rows
from bitmill.graph.recording import Graph
from bitmill.models.edits import Edits
from bitmill.models.roles import ATTENTION, EXPERTS, MLP
from bitmill.models.rope.scaling import read_rope, rope_settings, scaling_of
from bitmill.models.transformer import Transformer

_NAMES_OF_LONG_ROPE = ("longrope", "su", "yarn")


class Phi3(Transformer):
    defaults = {"rms_norm_eps": 1e-5, "max_position_embeddings": 4096}
    roles = ATTENTION | MLP | EXPERTS
    safetensors_names = Transformer.safetensors_names | {r"self_attn\.qkv_proj": "qkv", r"mlp\.gate_up_proj": "gate_up"}
    gguf_architectures = ("phi3",)
    gguf_names = {"attn_qkv": "qkv", "ffn_up": "gate_up"} | Transformer.gguf_names
    gguf_fused = ("qkv", "gate_up")

    @classmethod
    def from_gguf(cls, keys: Config, config: dict[str, Any]) -> dict[str, Any]:
        scaling = config["rope_scaling"]
        if "long_factor" in scaling:
            amplitude = scaling.pop("amplitude_factor", 1)
            scaling |= {"rope_type": "longrope", "attention_factor": amplitude}
        return {"original_max_position_embeddings": keys.get("rope.scaling.original_context_length", int)}

    def to_gguf(self, g: Graph) -> dict[str, Any]:
        stated = self.rope.settings["max_position_embeddings"]  # llama.cpp has the long factors too.
        return {"attention.sliding_window": 0, "context_length": min(filter(None, (stated, *self.windows)))}

    def slides(self, config: Config, layer: int) -> bool:
        return True

    def read_rope(self, config: Config) -> Rope:
        """The short factors hold only for the context that the model was first trained on."""
        config.require("lm_head_bias", False)
        for key in ("full_attn_mod", "interpolate_factor"):
            config.require(key, 1)
        rope = rope_settings(config, self.context)
        if scaling_of(rope) in _NAMES_OF_LONG_ROPE:
            rope.entries = {**rope.entries, "rope_type": "longrope"}
            if "short_factor" in rope:
                self.context = min(self.context, rope.count("original_max_position_embeddings"))
        return read_rope(rope, self.heads.size, may_be_partial=True)

    def edit(self, edits: Edits) -> None:
        keys = self.heads.kv_heads * self.heads.size
        edits.split("qkv", q=self.heads.queries * self.heads.size, k=keys, v=keys)
        edits.halve("gate_up", "gate", "up")

    def block(self, g: Graph, h: Rows, layer: int) -> Rows:
        x = g.rms_norm(h, "attention_norm")
        q, k, v = (g.linear(x, name) for name in "qkv")
        q, k = g.rope(q, self.rope), g.rope(k, self.rope)
        h += g.linear(g.attention(q, k, v, self.heads, window=self.windows[layer]), "o")
        return h + self.feed_forward(g, g.rms_norm(h, "mlp_norm"))
