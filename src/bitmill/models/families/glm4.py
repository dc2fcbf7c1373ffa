"""GLM-4, with a norm after each block too, and GLM-4.5's mixture of experts. RoPE rotates half of each head."""

from typing import Any

from bitmill.base.config import Config
from bitmill.graph.operations import Routing, Rows
from bitmill.graph.recording import Graph
from bitmill.models import routing
from bitmill.models.edits import Edits
from bitmill.models.roles import ATTENTION, EXPERTS, MLP, SHARED_EXPERTS
from bitmill.models.transformer import Transformer


class Glm4(Transformer):
    defaults = {"head_dim": 128, "partial_rotary_factor": 0.5, "rms_norm_eps": 1.5625e-7, "num_key_value_heads": 2}
    roles = ATTENTION | MLP
    has_partial_rope = True
    safetensors_names = Transformer.safetensors_names | {
        r"mlp\.gate_up_proj": "gate_up",
        "post_self_attn_layernorm": "attention_out_norm",
        "post_mlp_layernorm": "mlp_out_norm",
    }
    gguf_architectures = ("glm4",)
    gguf_names = {
        "ffn_up": "gate_up",
        "post_attention_norm": "attention_out_norm",
        "post_ffw_norm": "mlp_out_norm",
        **Transformer.gguf_names,
    }
    gguf_fused = ("gate_up",)

    def edit(self, edits: Edits) -> None:
        self.unpair_rows(edits)
        edits.halve("gate_up", "gate", "up")

    def block(self, g: Graph, h: Rows, layer: int) -> Rows:
        x = g.rms_norm(h, "attention_norm")
        q, k, v = (g.linear(x, name) for name in "qkv")
        mixed = g.attention(g.rope(q, self.rope), g.rope(k, self.rope), v, self.heads, window=self.windows[layer])
        h += g.rms_norm(g.linear(mixed, "o"), "attention_out_norm")
        return h + g.rms_norm(self.mlp(g, g.rms_norm(h, "mlp_norm")), "mlp_out_norm")


class Glm4Moe(Transformer):
    runs_mtp_head = True
    defaults = {"partial_rotary_factor": 0.5, "rms_norm_eps": 1e-5, "num_key_value_heads": 8, "num_experts_per_tok": 8}
    roles = ATTENTION | MLP | EXPERTS | SHARED_EXPERTS
    has_partial_rope = True
    safetensors_names = Transformer.safetensors_names | routing.SHARED_EXPERT
    gguf_architectures = ("glm4moe",)
    gguf_names = Transformer.gguf_names | routing.GGUF_SHARED_EXPERT
    gguf_spellings = ("post_attention_norm",)

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.mtp_layers = routing.mtp_layers(config)
        config.allow("use_qk_norm")

    @classmethod
    def from_gguf(cls, keys: Config, config: dict[str, Any]) -> dict[str, Any]:
        return routing.grouped_routing_from_gguf(keys, config)

    def to_gguf(self, g: Graph) -> dict[str, Any]:
        return routing.grouped_routing_to_gguf(self.routing)

    def read_routing(self, config: Config) -> Routing:
        return routing.read_grouped_routing(config)

    def block(self, g: Graph, h: Rows, layer: int) -> Rows:
        x = g.rms_norm(h, "attention_norm")
        q, k, v = (g.linear(x, name) for name in "qkv")
        if g.has("q_norm"):
            q = g.rms_norm(q, "q_norm", group=self.heads.size)
            k = g.rms_norm(k, "k_norm", group=self.heads.size)
        mixed = g.attention(g.rope(q, self.rope), g.rope(k, self.rope), v, self.heads, window=self.windows[layer])
        h += g.linear(mixed, "o")
        return h + self.feed_forward(g, g.rms_norm(h, "mlp_norm"))
