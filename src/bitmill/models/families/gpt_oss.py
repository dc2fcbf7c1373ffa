"""gpt-oss: experts with a clamped SwiGLU, attention sinks, and a short window in every other layer."""

from typing import Any

from bitmill.base.config import Config
from bitmill.graph.operations import Rows
from bitmill.graph.recording import Graph
from bitmill.kernels.rowwise.activation import Activation
from bitmill.models.roles import ATTENTION, EXPERTS, MLP
from bitmill.models.transformer import Transformer

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class GptOss(Transformer):
    defaults = {
        "rope_theta": 1.5e5,
        "rms_norm_eps": 1e-5,
        "head_dim": 64,
        "sliding_window": 128,
        "rope_parameters": _YARN,
    }
    roles = ATTENTION | MLP | EXPERTS
    safetensors_names = Transformer.safetensors_names | {r"self_attn\.sinks": "sinks"}
    interleaves_experts = True
    gguf_architectures = ("gpt-oss",)
    gguf_names = Transformer.gguf_names | {"attn_sinks": "sinks"}
    gguf_spellings = ("post_attention_norm",)

    @classmethod
    def from_gguf(cls, keys: Config, config: dict[str, Any]) -> dict[str, Any]:
        return {"rope_scaling": {"truncate": False} | config["rope_scaling"]}

    def to_gguf(self, g: Graph) -> dict[str, Any]:
        return self.window_to_gguf() | {"rope.scaling.yarn_truncate": self.rope.settings.get("truncate", True)}

    def slides(self, config: Config, layer: int) -> bool:
        return layer % 2 == 0

    def read_activation(self, config: Config) -> Activation:
        config.require("hidden_act", "silu")
        return Activation("swiglu", config.number("swiglu_alpha", 1.702), 1, config.number("swiglu_limit", 7))

    def block(self, g: Graph, h: Rows, layer: int) -> Rows:
        x = g.rms_norm(h, "attention_norm")
        q, k, v = (g.linear(x, name) for name in "qkv")
        q, k = g.rope(q, self.rope), g.rope(k, self.rope)
        h += g.linear(g.attention(q, k, v, self.heads, window=self.windows[layer], sinks="sinks"), "o")
        return h + self.feed_forward(g, g.rms_norm(h, "mlp_norm"))
