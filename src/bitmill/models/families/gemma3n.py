"""Gemma 3n: several residual streams, of which a layer computes one and predicts the others (AltUp).

As in Gemma 4, the last layers share keys and values, and each layer has an input of its own from a large table.
"""

import math
from statistics import NormalDist
from typing import Any

import numpy as np

from bitmill.base.config import Config
from bitmill.graph.operations import Rows
from bitmill.graph.recording import Graph
from bitmill.graph.roles import Role
from bitmill.models.edits import Edits, floats_of
from bitmill.models.families.gemma3 import Gemma3
from bitmill.models.families.gemma4 import Gemma4

_AGAINST_ZERO = 1e-20


class Gemma3n(Gemma4):
    defaults = Gemma4.defaults | {
        "vocab_size": 262400,
        "hidden_size": 2048,
        "num_hidden_layers": 35,
        "num_key_value_heads": 2,
        "max_position_embeddings": 32768,
        "final_logit_softcapping": 30.0,
        "num_kv_shared_layers": 15,
        "sliding_window_pattern": 5,
    }
    default_rope = {"rope_theta": 1e6}
    roles = Gemma4.roles | dict.fromkeys(("altup_in", "altup_out", "laurel_down", "laurel_up"), Role.BOTTLENECK)
    roles |= dict.fromkeys(("altup_router", "prediction", "correction"), Role.ROUTER)
    safetensors_outside = Gemma4.safetensors_outside | {
        r"altup_projections\.(\d+)": r"altup_in#\1",
        r"altup_unembed_projections\.(\d+)": r"altup_out#\1",
    }
    safetensors_names = Gemma4.safetensors_names | {
        r"altup\.(prediction|correction)_coefs": r"\1",
        r"altup\.correct_output_scale": "correction_scale",
        r"altup\.modality_router": "altup_router",
        r"altup\.router_norm": "altup_norm",
        r"laurel\.linear_left": "laurel_down",
        r"laurel\.linear_right": "laurel_up",
        r"laurel\.post_laurel_norm": "laurel_norm",
    }
    gguf_architectures = ("gemma3n",)
    gguf_outside = Gemma4.gguf_outside | {"altup_proj": "altup_in", "altup_unembd_proj": "altup_out"}
    gguf_names = Gemma4.gguf_names | {
        "altup_predict_coef": "prediction",
        "altup_correct_coef": "correction",
        "altup_correct_scale": "correction_scale",
        "altup_router": "altup_router",
        "altup_router_norm": "altup_norm",
        "laurel_l": "laurel_down",
        "laurel_r": "laurel_up",
        "laurel_post_norm": "laurel_norm",
    }
    writes_gguf = False

    def __init__(self, config: Config) -> None:
        super().__init__(config.with_defaults({"global_head_dim": config.count("head_dim")}))
        self.streams = config.count("altup_num_inputs", 4, minimum=2, maximum=16)
        self.cutoffs = self._cutoffs(config)
        config.require("altup_active_idx", 0)
        config.require("altup_correct_scale", True)
        config.allow("altup_coef_clip altup_lr_multiplier laurel_rank query_pre_attn_scalar")

    @classmethod
    def from_gguf(cls, keys: Config, config: dict[str, Any]) -> dict[str, Any]:
        shares = [NormalDist().cdf(each) for each in keys.several("activation_sparsity_scale", float)]
        return Gemma3.shared_from_gguf(keys, config) | {
            "num_key_value_heads": max(keys.several("attention.head_count_kv", int), default=None),
            "altup_num_inputs": keys.get("altup.num_inputs", int),
            "altup_active_idx": keys.get("altup.active_idx", int),
            "activation_sparsity_pattern": shares or None,
            "num_kv_shared_layers": int(keys.get("attention.shared_kv_layers", (int, float), 0)),
            "hidden_size_per_layer_input": keys.get("embedding_length_per_layer_input", int),
        }

    def edit(self, edits: Edits) -> None:
        super().edit(edits)
        edits.cut("prediction", {"prediction": np.arange(self.streams**2).reshape(self.streams, -1).T})
        edits.fold("correction_scale", "per_layer_gate", lambda scale, gate: floats_of(gate) * floats_of(scale))

    def forward(self, g: Graph) -> Rows:
        size = self.hidden_size
        others = self.streams - 1
        embedded = self.embed(g)
        projected = g.head_linear(g.repeat(embedded, size, others), "altup_in", heads=others, size=size)
        h = g.concat(embedded, self._as_large_as(g, projected, embedded))
        inputs = self.per_layer_inputs(g, embedded)
        for layer in g.layers(self.layers):
            h = self._altup_block(g, h, layer, g.slice(inputs, layer * self.per_layer_size, self.per_layer_size))
        first, rest = g.split(h, size, others * size)
        projected = g.head_linear(rest, "altup_out", heads=others, size=size)
        total = sum(g.split(self._as_large_as(g, projected, first), *[size] * others), start=first)
        return self.head(g, g.rms_norm(g.scale(total, 1 / self.streams), "norm"))

    def block(self, g: Graph, h: Rows, layer: int) -> Rows:
        x = g.rms_norm(h, "attention_norm")
        laurel = x + g.rms_norm(g.linear(g.linear(x, "laurel_down"), "laurel_up"), "laurel_norm")
        attended = g.rms_norm(g.linear(self.attention(g, x, layer), "o"), "attention_out_norm")
        h = g.scale(attended + h + laurel, 0.5**0.5)
        x = g.rms_norm(h, "mlp_norm")
        gate, up = g.linear(x, "gate"), g.linear(x, "up")
        if (cutoff := self.cutoffs[layer]) is not None:
            gate = g.gaussian_top_k(gate, cutoff)
        return h + g.rms_norm(g.linear(g.glu(gate, up, self.activation), "down"), "mlp_out_norm")

    def _altup_block(self, g: Graph, h: Rows, layer: int, own_input: Rows) -> Rows:
        size = self.hidden_size
        count = self.streams
        streams = g.split(h, *[size] * count)
        shares = g.split(g.linear(self._modalities(g, streams[0]), "prediction"), *[count] * count)
        parts = [g.weigh(g.repeat(stream, size, count), own) for stream, own in zip(streams, shares, strict=True)]
        predicted = sum(parts[1:], start=parts[0]) + h
        active = g.slice(predicted, 0, size)
        activated = self.block(g, active, layer)
        gains = g.linear(self._modalities(g, activated), "correction", count)
        innovation = g.repeat(activated + -1 * active, size, count)
        first, rest = g.split(g.weigh(innovation, gains) + innovation + predicted, size, (count - 1) * size)
        gated = g.glu(g.linear(first, "per_layer_gate"), own_input, self.activation)
        change = g.rms_norm(g.linear(gated, "per_layer_out"), "per_layer_out_norm")
        return g.concat(first, g.repeat(change, size, count - 1) + rest)

    def _modalities(self, g: Graph, x: Rows) -> Rows:
        normed = g.rms_norm(x, "altup_norm", scale=1 / self.hidden_size)
        return g.activate(g.linear(normed, "altup_router", self.streams), "tanh")

    def _as_large_as(self, g: Graph, streams: Rows, x: Rows) -> Rows:
        """Gives each stream the root mean square of x."""
        size = g.activate(g.dot(x, x, groups=1), "signed_root", slope=1 / self.hidden_size)
        return g.weigh(g.rms_norm(streams, None, group=self.hidden_size, epsilon=_AGAINST_ZERO), size)

    def _cutoffs(self, config: Config) -> list[float | None]:
        """In standard deviations above the mean: where each layer's gate starts to count, if it is sparse."""
        usual = [0.95 * (layer < 10 < self.layers) for layer in range(self.layers)]
        shares = config.get("activation_sparsity_pattern", list, usual)
        if len(shares) != self.layers or not all(isinstance(each, int | float) and 0 <= each < 1 for each in shares):
            raise config.refuse(f"activation_sparsity_pattern must have {self.layers} numbers from 0 to below 1.")
        return [round(NormalDist().inv_cdf(share), 6) if not math.isclose(share, 0) else None for share in shares]
