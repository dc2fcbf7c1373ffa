"""OLMoE: a mixture of experts, with one norm over all heads' queries and one over their keys."""

from typing import Any

from bitmill.base.config import Config
from bitmill.graph.operations import Rows
from bitmill.graph.recording import Graph
from bitmill.models.roles import ATTENTION, EXPERTS, MLP
from bitmill.models.transformer import Transformer


class Olmoe(Transformer):
    defaults = {"rms_norm_eps": 1e-5, "norm_topk_prob": False}
    roles = ATTENTION | MLP | EXPERTS
    gguf_architectures = ("olmoe",)

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.clip = config.number("clip_qkv", 0, minimum=0)

    @classmethod
    def from_gguf(cls, keys: Config, config: dict[str, Any]) -> dict[str, Any]:
        return {"clip_qkv": keys.get("attention.clamp_kqv", (int, float))}

    def to_gguf(self, g: Graph) -> dict[str, Any]:
        if self.heads.kv_heads != self.heads.queries:
            raise ValueError("llama.cpp needs OLMoE to have keys for each head. Save this model as a folder.")
        return {}

    def block(self, g: Graph, h: Rows, layer: int) -> Rows:
        x = g.rms_norm(h, "attention_norm")
        q, k, v = (g.linear(x, name) for name in "qkv")
        q, k = g.rms_norm(q, "q_norm"), g.rms_norm(k, "k_norm")
        if self.clip:
            q, k, v = (g.clip(each, self.clip) for each in (q, k, v))
        q, k = g.rope(q, self.rope), g.rope(k, self.rope)
        h += g.linear(g.attention(q, k, v, self.heads, window=self.windows[layer]), "o")
        return h + self.feed_forward(g, g.rms_norm(h, "mlp_norm"))
