"""Qwen3.5, Qwen3.6 and Qwen3-Next: gated DeltaNet in three layers of four, and gated attention in the fourth."""

from typing import Any, ClassVar

import numpy as np

from bitmill.base.config import Config
from bitmill.graph.operations import Rope, Rows
from bitmill.graph.recording import Graph
from bitmill.graph.roles import Role
from bitmill.kernels.attention.index import Index
from bitmill.models import mixers
from bitmill.models.edits import Edits, floats_of, runs
from bitmill.models.roles import ATTENTION, EXPERTS, MIXER, MLP, SHARED_EXPERTS
from bitmill.models.rope.scaling import mrope_from_gguf, mrope_to_gguf, read_mrope, rope_settings
from bitmill.models.routing import GGUF_SHARED_EXPERT, SHARED_EXPERT
from bitmill.models.transformer import FULL, RECURRENT, Transformer

_HEADS = ("linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim")
_TAPS = "linear_conv_kernel_dim"


class Qwen35(Transformer):
    runs_mtp_head: ClassVar[bool] = True
    defaults = {"head_dim": 256, "max_position_embeddings": 32768, "partial_rotary_factor": 0.25, _TAPS: 4}
    defaults |= dict(zip(_HEADS, (16, 32, 128, 128), strict=True))
    roles = ATTENTION | MLP | EXPERTS | SHARED_EXPERTS | MIXER
    roles |= dict.fromkeys(("attention_gate", "mixer_gate"), Role.ATTENTION)
    roles |= dict.fromkeys(("alpha", "beta", "shared_gain"), Role.ROUTER)
    layer_types = {FULL: FULL, RECURRENT: RECURRENT}
    output_gates: ClassVar[dict[str, str]] = {"silu": "silu", "swish": "silu"}
    safetensors_names = {
        **Transformer.safetensors_names,
        **mixers.MIXER,
        **SHARED_EXPERT,
        r"linear_attn\.in_proj_z": "mixer_gate",
        r"linear_attn\.in_proj_a": "alpha",
        r"linear_attn\.in_proj_b": "beta",
        r"linear_attn\.in_proj_(qkvz|ba)": r"by_key_head.\1",
        r"mlp\.shared_expert_gate": "shared_gain",
    }
    gguf_architectures: ClassVar[tuple[str, ...]] = ("qwen35", "qwen35moe")
    gguf_tiles_heads: ClassVar[bool] = True
    gguf_names = {
        **Transformer.gguf_names,
        **mixers.GGUF_MIXER,
        **GGUF_SHARED_EXPERT,
        "ssm_in": "by_key_head.qkvz",
        "ssm_ba": "by_key_head.ba",
        "attn_qkv": "mixer_in",
        "attn_gate": "mixer_gate",
        "attn_qkv_gate": "mixer_in_gate",
        "ssm_(alpha|beta|beta_alpha)": r"\1",
        "ffn_gate_inp_shexp": "shared_gain",
    }
    gguf_spellings = ("post_attention_norm", "attn_qkv")

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        heads = mixers.read_scan_heads(config, *_HEADS, tiled=config.get("tiled_value_heads", bool, False))
        gate = config.get("output_gate_type", str, "silu")
        if gate not in self.output_gates or self.activation.name != "silu":
            raise config.refuse(f"hidden_act must be silu, and output_gate_type one of {', '.join(self.output_gates)}.")
        self.delta_net = mixers.DeltaNet(heads, config.count(_TAPS, maximum=mixers.MAX_TAPS), self.output_gates[gate])
        config.allow("shared_expert_intermediate_size mamba_ssm_dtype mtp mtp_* num_mtp_layers")
        config.require("attn_output_gate", True)

    @classmethod
    def from_gguf(cls, keys: Config, config: dict[str, Any]) -> dict[str, Any]:
        recurrent = keys.several("attention.recurrent_layers", int)[: config["num_hidden_layers"]]
        return mixers.scan_from_gguf(keys, *_HEADS, _TAPS) | {
            **mrope_from_gguf(keys, config),
            "layer_types": [RECURRENT if each else FULL for each in recurrent] or None,
            "full_attention_interval": keys.get("full_attention_interval", int),
            "tiled_value_heads": cls.gguf_tiles_heads,
        }

    def to_gguf(self, g: Graph) -> dict[str, Any]:
        if self.delta_net.heads.key_size != self.delta_net.heads.value_size:
            raise ValueError("llama.cpp needs linear attention's keys and values of one size. Save it as a folder.")
        return {
            **mixers.scan_to_gguf(self.delta_net.heads, self.delta_net.taps),
            **(mrope_to_gguf(self.rope) if self.gguf_tiles_heads else {}),
            "attention.recurrent_layers": [kind == RECURRENT for kind in self.types],
            "full_attention_interval": [*self.types, FULL].index(FULL) + 1,
        }

    def reorder_for_gguf(self, edits: Edits) -> dict[str, Any]:
        """In the file, value heads take the key heads in turn."""
        heads = self.delta_net.heads
        if heads.tiled or not self.gguf_tiles_heads:
            return {}
        by_head = np.arange(heads.value_heads).reshape(heads.key_heads, -1).T.ravel()
        values = (by_head[:, None] * heads.value_size + np.arange(heads.value_size)).ravel()
        keys = 2 * heads.key_heads * heads.key_size
        orders = dict.fromkeys(("alpha", "beta", "rates", "time_step_bias"), by_head) | {"mixer_gate": values}
        orders |= dict.fromkeys(("mixer_in", "conv"), np.concatenate([np.arange(keys), keys + values]))
        for name, order in orders.items():
            edits.cut(name, {name: order})
        edits.change("mixer_out", lambda weights: weights[:, values])
        return {"tiled_value_heads": True}

    def default_type(self, config: Config, layer: int) -> str:
        return RECURRENT if (layer + 1) % config.count("full_attention_interval", 4) else FULL

    def read_rope(self, config: Config) -> Rope:
        return read_mrope(rope_settings(config, self.context), self.heads.size, [11, 11, 10], interleaved=True)

    def edit(self, edits: Edits) -> None:
        heads = self.delta_net.heads
        ratio = heads.value_heads // heads.key_heads
        values = ratio * heads.value_size
        q, k, v, z = runs(heads.key_heads, heads.key_size, heads.key_size, values, values)
        edits.cut("by_key_head.qkvz", {"mixer_in": np.concatenate([q, k, v], axis=None), "mixer_gate": z})
        edits.cut("by_key_head.ba", dict(zip(("beta", "alpha"), runs(heads.key_heads, ratio, ratio), strict=True)))
        edits.split("mixer_in_gate", mixer_in=q.size + k.size + v.size, mixer_gate=z.size)
        edits.halve("beta_alpha", "beta", "alpha")
        queries, gates = runs(self.heads.queries, self.heads.size, self.heads.size)
        edits.cut("q", {"q": queries, "attention_gate": gates})
        edits.change("shared_gain", lambda row: np.atleast_2d(floats_of(row)))
        edits.add_one(r".*(?<!mixer_)norm")
        edits.recurrent_forms()

    def block(self, g: Graph, h: Rows, layer: int) -> Rows:
        h += self.mixer(g, g.rms_norm(h, "attention_norm"), layer)
        return h + self.feed_forward(g, g.rms_norm(h, "mlp_norm"))

    def mixer(self, g: Graph, x: Rows, layer: int) -> Rows:
        if self.types[layer] == RECURRENT:
            return self.delta_net(g, x)
        q, k, v, gate = (g.linear(x, name) for name in ("q", "k", "v", "attention_gate"))
        index = self.index(g, x)
        q = g.rope(g.rms_norm(q, "q_norm", group=self.heads.size), self.rope)
        k = g.rope(g.rms_norm(k, "k_norm", group=self.heads.size), self.rope)
        return g.linear(g.gate(g.attention(q, k, v, self.heads, index=index), gate, "sigmoid"), "o")

    def index(self, g: Graph, x: Rows) -> tuple[Index, Rows, Rows] | None:
        """What chooses the positions that attention sees. None is all of them."""
        return None


class Qwen3Next(Qwen35):
    gguf_architectures = ("qwen3next",)
    gguf_tiles_heads = False
    gguf_fused = ("by_key_head.ba",)
