"""Nemotron-H: each layer is one block, of Mamba-2, attention without RoPE, an MLP or experts. No MLP is gated."""

from typing import Any

from bitmill.base.config import Config
from bitmill.graph.operations import Experts, Rope, Routing, Rows
from bitmill.graph.recording import Graph
from bitmill.graph.roles import Role
from bitmill.kernels.rowwise.activation import Activation
from bitmill.models import mixers, routing
from bitmill.models.edits import Edits
from bitmill.models.family import activation_named
from bitmill.models.roles import ATTENTION, EXPERTS, MIXER, MLP, SHARED_EXPERTS
from bitmill.models.transformer import FULL, RECURRENT, Transformer

_MLP = "mlp"  # Or experts, if the layer has a router.
_HEADS = ("n_groups", "mamba_num_heads", "ssm_state_size", "mamba_head_dim")
# In turn: what the tensors show; what only training reads; how transformers runs it; what it does not read.
_HARMLESS = """
    use_bias use_conv_bias mamba_conv_bias mamba_proj_bias moe_latent_size moe_shared_expert_intermediate_size
    time_step_m* time_step_floor mamba_dt_m* mamba_dt_init_floor rescale_prenorm_residual
    *chunk_size use_mamba_kernels mamba_ssm_cache_dtype residual_in_fp32 num_logits_to_keep moe_shared_expert_overlap
    expand mamba_expand time_step_rank rms_norm_eps norm_eps rope_theta partial_rotary_factor mtp_* num_nextn_*
"""


class NemotronH(Transformer):
    defaults = {"max_position_embeddings": 4096, "layer_norm_epsilon": 1e-5, "mlp_hidden_act": "relu2", "head_dim": 128}
    defaults |= {"conv_kernel": 4, "num_key_value_heads": 8} | dict(zip(_HEADS, (8, 128, 128, 64), strict=True))
    roles = ATTENTION | MLP | EXPERTS | SHARED_EXPERTS | MIXER
    roles |= dict.fromkeys(("to_latent", "from_latent"), Role.BOTTLENECK)
    layer_types = {
        **dict.fromkeys((RECURRENT, "mamba", "M"), RECURRENT),
        **dict.fromkeys((FULL, "attention", "*"), FULL),
        **dict.fromkeys((_MLP, "moe", "-", "E"), _MLP),
    }
    epsilon_key = "layer_norm_epsilon"
    safetensors_outside = Transformer.safetensors_outside | {"embeddings?": "embedding", "norm_f": "norm"}
    safetensors_names = {
        **mixers.MIXER,
        **routing.SHARED_EXPERT,
        "norm": "block_norm",
        r"mixer\.([qkvo]|up|down)_proj": r"\1",
        r"mixer\.gate": "router",
        r"mixer\.experts\.(up|down)_proj": r"experts.\1",
        r"mixer\.experts\.(\d+)\.(up|down)_proj": r"experts.\2#\1",
        r"mixer\.switch_mlp\.fc1": "experts.up",
        r"mixer\.switch_mlp\.fc2": "experts.down",
        r"mixer\.fc1_latent_proj": "to_latent",
        r"mixer\.fc2_latent_proj": "from_latent",
    }
    gguf_architectures = ("nemotron_h", "nemotron_h_moe")
    gguf_pairs_rows = True
    gguf_names = {
        **Transformer.gguf_names,
        **mixers.GGUF_MIXER,
        **routing.GGUF_SHARED_EXPERT,
        "attn_norm": "block_norm",
        "ffn_latent_down": "to_latent",
        "ffn_latent_up": "from_latent",
    }

    def __init__(self, config: Config) -> None:
        pattern = list(config.get("hybrid_override_pattern", str, ""))
        types = config.get("layers_block_type", list, config.get("layer_types", list, pattern))
        stated = {"layer_types": types, "num_hidden_layers": len(types)}
        older = {"n_groups": "mamba_n_groups", "conv_kernel": "mamba_d_conv", "time_step_limit": "mamba_dt_limit"}
        stated |= {key: config.get(name, (int, list)) for key, name in older.items() if name in config}
        config = config.with_defaults({})
        config.entries = {**config.entries, **stated}
        super().__init__(config)
        taps = config.count("conv_kernel", maximum=mixers.MAX_TAPS)
        self.mamba = mixers.Mamba(mixers.read_scan_heads(config, *_HEADS), taps, mixers.read_dt_limits(config))
        config.allow(_HARMLESS)
        config.require("mamba_hidden_act", "silu")
        config.require("attention_head_dim", self.heads.size)
        config.require("mamba_num_groups", self.mamba.heads.key_heads)
        config.require("mamba_state_dim", self.mamba.heads.key_size)

    @classmethod
    def from_gguf(cls, keys: Config, config: dict[str, Any]) -> dict[str, Any]:
        layers = zip(
            keys.several("attention.head_count_kv", int), keys.several("feed_forward_length", int), strict=False
        )
        types = [_MLP if neurons else FULL if heads else RECURRENT for heads, neurons in layers]
        keys.allow("moe_latent_size")
        return {
            **routing.grouped_routing_from_gguf(keys, config),
            **mixers.scan_from_gguf(keys, *_HEADS, "conv_kernel"),
            "layer_types": types[: config["num_hidden_layers"]],
            "layer_norm_epsilon": config.get("rms_norm_eps", keys.get("attention.layer_norm_epsilon", float)),
            "rope_scaling": None,
        }

    def to_gguf(self, g: Graph) -> dict[str, Any]:
        return {
            **mixers.scan_to_gguf(self.mamba.heads, self.mamba.taps),
            **(routing.grouped_routing_to_gguf(self.routing) if g.all_of(Experts) else {}),
            "attention.head_count_kv": self.kv_heads_by_layer(g),
            "feed_forward_length": [int(kind == _MLP) for kind in self.types],  # The tensors give the real sizes.
            "attention.layer_norm_epsilon": self.epsilon,
            "rope.scaling.finetuned": False,
        }

    def gguf_shapes(self) -> dict[str, tuple[int, ...]]:
        return self.mamba.gguf_shapes

    def read_rope(self, config: Config) -> Rope:
        return Rope(self.heads.size, (0.0,) * (self.heads.size // 2))  # GGUF pairs the rows all the same.

    def read_activation(self, config: Config) -> Activation:
        return activation_named(config, "mlp_hidden_act")

    def read_routing(self, config: Config) -> Routing:
        return routing.read_grouped_routing(config)

    def edit(self, edits: Edits) -> None:
        super().edit(edits)
        edits.recurrent_forms()

    def block(self, g: Graph, h: Rows, layer: int) -> Rows:
        x = g.rms_norm(h, "block_norm")
        if self.types[layer] == RECURRENT:
            return h + self.mamba(g, x)
        if self.types[layer] == FULL:
            q, k, v = (g.linear(x, name) for name in "qkv")
            return h + g.linear(g.attention(q, k, v, self.heads), "o")
        if not g.has("router"):
            return h + self.mlp(g, x)
        logits = g.linear(x, "router")
        latent = g.linear(x, "to_latent") if g.has("to_latent") else x
        shared = self.mlp(g, x, "shared.")
        routed = g.experts(latent, logits, self.activation, self.routing, gated=False)
        return h + (shared + (routed if latent is x else g.linear(routed, "from_latent")))

    def mlp(self, g: Graph, x: Rows, stem: str = "") -> Rows:
        return g.linear(g.activate(g.linear(x, f"{stem}up"), self.activation.name), f"{stem}down")
