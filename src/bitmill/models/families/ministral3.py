"""Ministral 3: Mistral with YaRN, and queries that grow each time the text passes the trained context."""

from dataclasses import replace
from typing import Any

from bitmill.base.config import Config
from bitmill.graph.operations import Rope, Rows
from bitmill.graph.recording import Graph
from bitmill.models.roles import ATTENTION, EXPERTS, MLP
from bitmill.models.rope.scaling import read_rope, rope_settings
from bitmill.models.transformer import Transformer

_YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16384}
_YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}


class Ministral3(Transformer):
    defaults = {"head_dim": 128, "rms_norm_eps": 1e-5, "max_position_embeddings": 262144, "rope_parameters": _YARN}
    roles = ATTENTION | MLP | EXPERTS
    gguf_architectures = ("mistral3",)
    gguf_pairs_rows = True

    @classmethod
    def from_gguf(cls, keys: Config, config: dict[str, Any]) -> dict[str, Any]:
        growth = {"llama_4_scaling_beta": keys.get("attention.temperature_scale", (int, float), 0)}
        return {"rope_scaling": config["rope_scaling"] | growth, "rope_parameters": {}}

    def to_gguf(self, g: Graph) -> dict[str, Any]:
        return {
            "rope.scaling.yarn_log_multiplier": float(self.rope.settings.get("mscale_all_dim", 0)) or None,
            "attention.temperature_scale": self._query_rope.growth,
        }

    def read_rope(self, config: Config) -> Rope:
        settings = rope_settings(config, self.context)
        growth = settings.number("llama_4_scaling_beta", 0, minimum=0)
        settings.allow("max_position_embeddings")
        rope = read_rope(settings, self.heads.size)
        self._query_rope = replace(rope, growth=growth, period=settings.count("original_max_position_embeddings"))
        return rope

    def slides(self, config: Config, layer: int) -> bool:
        return True

    def block(self, g: Graph, h: Rows, layer: int) -> Rows:
        x = g.rms_norm(h, "attention_norm")
        q, k, v = (g.linear(x, name) for name in "qkv")
        q, k = g.rope(q, self._query_rope), g.rope(k, self.rope)
        h += g.linear(g.attention(q, k, v, self.heads, window=self.windows[layer]), "o")
        return h + self.feed_forward(g, g.rms_norm(h, "mlp_norm"))
