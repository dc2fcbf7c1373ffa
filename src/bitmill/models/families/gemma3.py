"""Gemma 3: a norm before and after each block, and five sliding layers for each that sees all the context."""

from typing import Any, ClassVar

from bitmill.base.config import Config
from bitmill.graph.operations import Rope, Rows
from bitmill.graph.recording import Graph
from bitmill.kernels.rowwise.activation import Activation
from bitmill.models.edits import Edits
from bitmill.models.family import activation_named
from bitmill.models.roles import ATTENTION, MLP
from bitmill.models.rope.scaling import rope_by_layer_type
from bitmill.models.transformer import FULL, SLIDING, Transformer

_LAYERS_OF_27B = 62


def attention_scalar_from_gguf(config: dict[str, Any], layers_of_27b: int) -> dict[str, Any]:
    """A GGUF file has no scale for attention. Of the published models, only the largest has an unusual one."""
    is_27b = config["num_hidden_layers"] == layers_of_27b
    scalar = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    return {"query_pre_attn_scalar": scalar}


class Gemma3(Transformer):
    defaults = {
        "vocab_size": 262208,
        "hidden_size": 2304,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
        "rope_theta": 1e6,
        "hidden_activation": "gelu_pytorch_tanh",
        "tie_word_embeddings": True,
    }
    roles = ATTENTION | MLP
    default_rope: ClassVar[dict[str, Any]] = {"rope_theta": 1e6}
    safetensors_names = Transformer.safetensors_names | {
        "post_attention_layernorm": "attention_out_norm",
        "pre_feedforward_layernorm": "mlp_norm",
        "post_feedforward_layernorm": "mlp_out_norm",
    }
    gguf_architectures: ClassVar[tuple[str, ...]] = ("gemma3",)
    gguf_names = {"post_attention_norm": "attention_out_norm", "post_ffw_norm": "mlp_out_norm"} | Transformer.gguf_names

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.sliding_rope = rope_by_layer_type(config, SLIDING, self.heads.size, self.context, {"rope_theta": 1e4})
        self.attention_scale = self.read_attention_scale(config)
        self.logit_cap = config.number("final_logit_softcapping", 0, minimum=0)
        config.allow("sliding_window _sliding_window_pattern cache_implementation")
        config.require("use_bidirectional_attention", False, "vision")

    @classmethod
    def from_gguf(cls, keys: Config, config: dict[str, Any]) -> dict[str, Any]:
        return cls.shared_from_gguf(keys, config) | attention_scalar_from_gguf(config, _LAYERS_OF_27B)

    def to_gguf(self, g: Graph) -> dict[str, Any]:
        period = [*self.types, FULL].index(FULL) + 1
        own = {"rope.freq_base_swa": float(self.sliding_rope.settings["rope_theta"])}
        own |= {"final_logit_softcapping": self.logit_cap} if self.logit_cap else {}
        return self.window_to_gguf() | own | {"attention.sliding_window_pattern": period}

    @staticmethod
    def shared_from_gguf(keys: Config, config: dict[str, Any]) -> dict[str, Any]:
        pattern = keys.several("attention.sliding_window_pattern", int)
        is_listed = len(pattern) > 1
        period = None if is_listed else min(pattern, default=None)
        return {
            "sliding_window_pattern": period if "sliding_window" in config else 1,
            "layer_types": [SLIDING if slides else FULL for slides in pattern] if is_listed else None,
            "rope_local_base_freq": keys.get("rope.freq_base_swa", (int, float)),
            "final_logit_softcapping": keys.get("final_logit_softcapping", (int, float)),
            "hidden_activation": config.get("hidden_act"),
            "hidden_act": None,
        }

    def slides(self, config: Config, layer: int) -> bool:
        return (layer + 1) % config.count("sliding_window_pattern", 6) != 0

    def read_rope(self, config: Config) -> Rope:
        return rope_by_layer_type(config, FULL, self.heads.size, self.context, self.default_rope)

    def read_activation(self, config: Config) -> Activation:
        config.require("hidden_act", config.get("hidden_activation", str))
        return activation_named(config, "hidden_activation")

    def read_attention_scale(self, config: Config) -> float:
        return float(config.number("query_pre_attn_scalar", 256) ** -0.5)

    def edit(self, edits: Edits) -> None:
        edits.add_one(r"\w*norm")

    def embed(self, g: Graph) -> Rows:
        return g.embed("embedding", scale=self.hidden_size**0.5)

    def block(self, g: Graph, h: Rows, layer: int) -> Rows:
        rope = self.sliding_rope if self.types[layer] == SLIDING else self.rope
        x = g.rms_norm(h, "attention_norm")
        q, k, v = (g.linear(x, name) for name in "qkv")
        q = g.rope(g.rms_norm(q, "q_norm", group=self.heads.size), rope)
        k = g.rope(g.rms_norm(k, "k_norm", group=self.heads.size), rope)
        mixed = g.attention(q, k, v, self.heads, window=self.windows[layer], scale=self.attention_scale)
        h += g.rms_norm(g.linear(mixed, "o"), "attention_out_norm")
        return h + g.rms_norm(self.mlp(g, g.rms_norm(h, "mlp_norm")), "mlp_out_norm")
