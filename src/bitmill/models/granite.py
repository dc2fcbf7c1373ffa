"""Granite and its mixture of experts: Llama's shape, with four scaling factors."""

from typing import Any

from bitmill.formats.settings import Settings
from bitmill.graph.operations import Rows
from bitmill.graph.recording import Graph
from bitmill.models.transformer import Transformer


class Granite(Transformer):
    gguf_architectures = ("granite",)
    gguf_pairs_rows = True

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        self.embedding_scale = config.number("embedding_multiplier", 1)
        self.attention_scale = config.number("attention_multiplier", 1)
        self.residual_scale = config.number("residual_multiplier", 1)
        self.logit_scale = 1 / config.number("logits_scaling", 1)
        config.require("position_embedding_type", "nope")
        self.has_rope = config.entries.get("position_embedding_type") != "nope"

    @classmethod
    def from_gguf(cls, keys: Settings, config: dict[str, Any]) -> dict[str, Any]:
        """To llama.cpp, 0 means that there is no such factor, and `finetuned` is the switch of RoPE."""
        return {
            "embedding_multiplier": keys.get("embedding_scale", (int, float)) or 1,
            "attention_multiplier": keys.get("attention.scale", (int, float)) or config["head_dim"] ** -0.5,
            "residual_multiplier": keys.get("residual_scale", (int, float)) or 1,
            "logits_scaling": keys.get("logit_scale", (int, float)) or 1,
            "position_embedding_type": "rope" if keys.get("rope.scaling.finetuned", bool, True) else "nope",
        }

    def forward(self, g: Graph) -> Rows:
        h = g.embed("embedding", scale=self.embedding_scale)
        for layer in g.layers(self.layers):
            h = self.block(g, h, layer)
        return self.head(g, g.rms_norm(h, "norm", scale=self.logit_scale))

    def block(self, g: Graph, h: Rows, layer: int) -> Rows:
        x = g.rms_norm(h, "attention_norm")
        q, k, v = (g.linear(x, name) for name in "qkv")
        if self.has_rope:
            q, k = g.rope(q, self.rope), g.rope(k, self.rope)
        mixed = g.attention(q, k, v, self.heads, window=self.windows[layer], scale=self.attention_scale)
        h += self.residual_scale * g.linear(mixed, "o")
        return h + self.residual_scale * self.feed_forward(g, g.rms_norm(h, "mlp_norm"))


class GraniteMoe(Granite):
    gguf_architectures = ("granitemoe",)

    @classmethod
    def from_gguf(cls, keys: Settings, config: dict[str, Any]) -> dict[str, Any]:
        return super().from_gguf(keys, config) | {"position_embedding_type": "rope"}  # It has no such switch.
