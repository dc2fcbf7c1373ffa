"""LFM2 and LFM3: most layers have a short gated convolution in the place of attention."""

from typing import Any, ClassVar

from bitmill.base.config import Config
from bitmill.graph.operations import Experts, Rope, Routing, Rows
from bitmill.graph.recording import Graph
from bitmill.graph.roles import Role
from bitmill.models.edits import Edits
from bitmill.models.mixers import MAX_TAPS
from bitmill.models.roles import ATTENTION, EXPERTS, MIXER, MLP, SHARED_EXPERTS
from bitmill.models.rope.scaling import rope_by_layer_type
from bitmill.models.routing import grouped_routing_from_gguf, grouped_routing_to_gguf, read_grouped_routing
from bitmill.models.transformer import FULL, SLIDING, Transformer

CONV = "conv"
_PARTS = {"w1": "gate", "w3": "up", "w2": "down"}
# The tensors show these, or they repeat other keys, or only training reads them.
_HARMLESS = """
    conv_bias conv_dim conv_dim_out num_heads num_dense_layers use_expert_bias use_sandwich_norm use_attention_gate
    block_dim block_ff_dim block_auto_adjust_ff_dim block_ffn_dim_multiplier block_multiple_of block_norm_eps
    *_init_scale *_xavier_init
"""


class Lfm2(Transformer):
    defaults = {"rope_theta": 1e6, "norm_eps": 1e-5, "max_position_embeddings": 128000, "conv_L_cache": 3}
    defaults |= {"tie_word_embeddings": True}
    roles = ATTENTION | MLP | EXPERTS | SHARED_EXPERTS | MIXER | {"head_gains": Role.ROUTER}
    layer_types = {FULL: FULL, CONV: CONV}
    epsilon_key = "norm_eps"
    safetensors_outside = Transformer.safetensors_outside | {"embedding_norm": "norm"}
    safetensors_names = {
        **Transformer.safetensors_names,
        **{rf"feed_forward\.{theirs}": ours for theirs, ours in _PARTS.items()},
        **{rf"feed_forward\.experts\.(\d+)\.{theirs}": rf"experts.{ours}#\1" for theirs, ours in _PARTS.items()},
        r"feed_forward\.(?:experts|switch_mlp)\.(gate_up|gate|up|down)_proj": r"experts.\1",
        r"feed_forward\.(gate|up|down)_proj": r"\1",
        r"feed_forward\.gate": "router",
        r"feed_forward\.expert": "selection",
        "operator_norm": "attention_norm",
        "ffn_norm": "mlp_norm",
        "post_operator_norm": "attention_out_norm",
        "post_ffn_norm": "mlp_out_norm",
        r"self_attn\.out_proj": "o",
        r"self_attn\.([qk])_layernorm": r"\1_norm",
        r"self_attn\.(?:gate|g)_proj": "head_gains",
        r"conv\.(in|out)_proj": r"mixer_\1",
        r"conv\.conv": "conv",
    }
    gguf_architectures: ClassVar[tuple[str, ...]] = ("lfm2", "lfm2moe")
    gguf_outside = Transformer.gguf_outside | {"token_embd_norm": "norm"}
    gguf_names = {
        "post_attention_norm": "attention_out_norm",
        "post_ffw_norm": "mlp_out_norm",
        **Transformer.gguf_names,
        "attn_gate": "head_gains",
        "exp_probs_b": "selection",
        r"shortconv\.(in|out)_proj": r"mixer_\1",
        r"shortconv\.conv": "conv",
    }
    gguf_spellings: ClassVar[tuple[str, ...]] = ("token_embd_norm",)

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.sliding_rope = self.rope
        self.taps = config.count("conv_L_cache", maximum=MAX_TAPS)
        self.may_tie = config.get("tie_embedding", bool, self.may_tie)
        config.allow(_HARMLESS)
        config.require("theta", config.get("rope_theta", (int, float)))
        for key in ("block_use_swiglu", "use_pos_enc"):
            config.require(key, True)

    @classmethod
    def from_gguf(cls, keys: Config, config: dict[str, Any]) -> dict[str, Any]:
        attends = keys.several("attention.head_count_kv", int)
        slides = keys.several("attention.sliding_window_pattern", int) or [False] * len(attends)
        layers = zip(attends, slides, strict=False)
        return grouped_routing_from_gguf(keys, config) | {
            "layer_types": [CONV if not heads else SLIDING if sliding else FULL for heads, sliding in layers],
            "conv_L_cache": keys.get("shortconv.l_cache", int),
            "norm_topk_prob": config.get("norm_topk_prob", True),
            "norm_eps": config.get("rms_norm_eps"),
            "rms_norm_eps": None,
        }

    def to_gguf(self, g: Graph) -> dict[str, Any]:
        own = {"attention.head_count_kv": self.kv_heads_by_layer(g), "shortconv.l_cache": self.taps}
        return own | (grouped_routing_to_gguf(self.routing) if g.all_of(Experts) else {})

    def default_type(self, config: Config, layer: int) -> str:
        return FULL if "full_attn_idxs" not in config or layer in config.several("full_attn_idxs", int) else CONV

    def read_routing(self, config: Config) -> Routing:
        return read_grouped_routing(config)

    def edit(self, edits: Edits) -> None:
        edits.recurrent_forms()

    def block(self, g: Graph, h: Rows, layer: int) -> Rows:
        x = g.rms_norm(h, "attention_norm")
        y = self._convolution(g, x) if self.types[layer] == CONV else self._attention(g, x, layer)
        h += g.rms_norm(y, "attention_out_norm") if g.has("attention_out_norm") else y
        y = self.feed_forward(g, g.rms_norm(h, "mlp_norm"))
        return h + (g.rms_norm(y, "mlp_out_norm") if g.has("mlp_out_norm") else y)

    def _convolution(self, g: Graph, x: Rows) -> Rows:
        b, c, x = g.split(g.linear(x, "mixer_in"), *[self.hidden_size] * 3)
        return g.linear(c * g.convolve(b * x, "conv", taps=self.taps), "mixer_out")

    def _attention(self, g: Graph, x: Rows, layer: int) -> Rows:
        rope = self.sliding_rope if self.types[layer] == SLIDING else self.rope
        q, k, v = (g.linear(x, name) for name in "qkv")
        gains = g.linear(x, "head_gains", self.heads.queries) if g.has("head_gains") else None
        q = g.rope(g.rms_norm(q, "q_norm", group=self.heads.size), rope)
        k = g.rope(g.rms_norm(k, "k_norm", group=self.heads.size), rope)
        mixed = g.attention(q, k, v, self.heads, window=self.windows[layer])
        return g.linear(g.weigh(mixed, g.activate(gains, "sigmoid")) if gains else mixed, "o")


class Lfm3(Lfm2):
    defaults = Lfm2.defaults | {"conv_L_cache": 7, "head_dim": 128, "sliding_window": 256}
    layer_types = Lfm2.layer_types | {SLIDING: SLIDING}
    gguf_architectures = ("lfm3",)
    gguf_spellings = ()

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.sliding_rope = rope_by_layer_type(config, SLIDING, self.heads.size, self.context, {"rope_theta": 1e4})

    @classmethod
    def from_gguf(cls, keys: Config, config: dict[str, Any]) -> dict[str, Any]:
        return super().from_gguf(keys, config) | {"rope_local_base_freq": keys.get("rope.freq_base_swa", (int, float))}

    def to_gguf(self, g: Graph) -> dict[str, Any]:
        base = float(self.sliding_rope.settings["rope_theta"])
        return super().to_gguf(g) | self.window_to_gguf(lists_layers=True) | {"rope.freq_base_swa": base}

    def default_type(self, config: Config, layer: int) -> str:
        return FULL if layer % 4 == 2 else SLIDING if layer % 4 == 0 and layer else CONV

    def read_rope(self, config: Config) -> Rope:
        default = {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.5}
        return rope_by_layer_type(config, FULL, self.heads.size, self.context, default)
