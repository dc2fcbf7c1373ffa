"""Granite and its mixture of experts: Llama's shape, with four scaling factors."""

from typing import Any, ClassVar

from bitmill.base.config import Config
from bitmill.graph.operations import Rows
from bitmill.graph.recording import Graph
from bitmill.models.roles import ATTENTION, EXPERTS, MLP, SHARED_EXPERTS
from bitmill.models.routing import GGUF_SHARED_EXPERT
from bitmill.models.transformer import Transformer


class Granite(Transformer):
    roles = ATTENTION | MLP | EXPERTS | SHARED_EXPERTS
    gguf_architectures: ClassVar[tuple[str, ...]] = ("granite",)
    gguf_names = Transformer.gguf_names | GGUF_SHARED_EXPERT
    gguf_pairs_rows = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.embedding_scale = config.number("embedding_multiplier", 1)
        self.attention_scale = config.number("attention_multiplier", 1)
        self.residual_scale = config.number("residual_multiplier", 1)
        self.logit_scale = 1 / config.number("logits_scaling", 1)
        config.require("position_embedding_type", "nope")
        self.has_rope = config.entries.get("position_embedding_type") != "nope"

    @classmethod
    def from_gguf(cls, keys: Config, config: dict[str, Any]) -> dict[str, Any]:
        """To llama.cpp, 0 means that there is no such factor, and `finetuned` is the switch of RoPE."""
        keys.allow("ssm.*")  # Granite 4 has these even where no layer is recurrent.
        return {
            "embedding_multiplier": keys.get("embedding_scale", (int, float)) or 1,
            "attention_multiplier": keys.get("attention.scale", (int, float)) or config["head_dim"] ** -0.5,
            "residual_multiplier": keys.get("residual_scale", (int, float)) or 1,
            "logits_scaling": keys.get("logit_scale", (int, float)) or 1,
            "position_embedding_type": "rope" if keys.get("rope.scaling.finetuned", bool, True) else "nope",
        }

    def to_gguf(self, g: Graph) -> dict[str, Any]:
        scales = {"embedding_scale": self.embedding_scale, "residual_scale": self.residual_scale}
        scales |= {"attention.scale": self.attention_scale, "logit_scale": 1 / self.logit_scale}
        return {key: float(value) for key, value in scales.items()}

    def embed(self, g: Graph) -> Rows:
        return g.embed("embedding", scale=self.embedding_scale)

    def block(self, g: Graph, h: Rows, layer: int) -> Rows:
        h += self.residual_scale * self.mixer(g, g.rms_norm(h, "attention_norm"), layer)
        return h + self.residual_scale * self.feed_forward(g, g.rms_norm(h, "mlp_norm"))

    def mixer(self, g: Graph, x: Rows, layer: int) -> Rows:
        q, k, v = (g.linear(x, name) for name in "qkv")
        if self.has_rope:
            q, k = g.rope(q, self.rope), g.rope(k, self.rope)
        return g.linear(g.attention(q, k, v, self.heads, window=self.windows[layer], scale=self.attention_scale), "o")


class GraniteMoe(Granite):
    gguf_architectures = ("granitemoe",)

    @classmethod
    def from_gguf(cls, keys: Config, config: dict[str, Any]) -> dict[str, Any]:
        return super().from_gguf(keys, config) | {"position_embedding_type": "rope"}  # It has no such switch.
