"""Gemma 4's towers. An image keeps its shape, and is scaled to a fixed budget of tokens."""

import math
from typing import Any, ClassVar

import numpy as np

from bitmill.base import checks
from bitmill.base.image_input import Size
from bitmill.graph.operations import Rows
from bitmill.graph.recording import Graph
from bitmill.models.edits import Edits, floats_of
from bitmill.models.families import gemma4
from bitmill.models.family import activation_named
from bitmill.models.towers.tower import (
    CHANNELS,
    HEIGHT,
    WIDTH,
    Coordinates,
    Tower,
    TowerSettings,
    axial_rope,
    rope_frequencies,
)
from bitmill.models.transformer import FULL, SLIDING
from bitmill.quant.floats import Floats

_MAX_SOFT_TOKENS = 1120
_LARGEST = np.finfo(np.float32).max


class Gemma4Base(Tower):
    processor_defaults = {"do_normalize": False}
    marker = in_text = "<|image|>"
    placeholder = "<pad>"  # An image's rows take this token's inputs for each layer.
    bidirectional_types: ClassVar[tuple[str, ...]] = (SLIDING,)
    table_rows: int  # For each axis.

    def __init__(self, settings: TowerSettings) -> None:
        super().__init__(settings)
        text = settings.text
        self.pooling_size = settings.vision.count("pooling_kernel_size", 3, maximum=16)
        own = settings.processor.count("max_soft_tokens", 280, maximum=_MAX_SOFT_TOKENS)
        self.max_tokens = min(own, settings.max_tokens or own)
        if isinstance(text, gemma4.Gemma4) and text.is_bidirectional_in_images:
            kinds = self.bidirectional_types
            self.bidirectional_layers = frozenset(layer for layer, kind in enumerate(text.types) if kind in kinds)
        settings.processor.require("pooling_kernel_size", self.pooling_size)

    def resized(self, size: Size) -> Size:
        unit = self.block_pixels
        factor = math.sqrt(self.max_tokens * unit**2 / (size.width * size.height))
        width, height = (math.floor(factor * side / unit) for side in size)
        longest = min(max(size) // min(size), self.max_tokens)  # Of an image that is one block wide.
        width, height = (width, height) if width and height else (longest, 1) if width else (1, longest)
        return Size(width * unit, height * unit)

    def text_of(self, size: Size) -> str:
        return f"<|image>{self.placeholder * self.tokens(self.resized(size))}<image|>"

    def position_rows(self, table: Floats, y: Coordinates, x: Coordinates) -> Floats:
        if max(x.max(), y.max()) >= self.table_rows:
            raise ValueError(f"{self.source} has positions for only {self.table_rows} patches on a side.")
        return table[x] + table[self.table_rows + y]

    def edit(self, edits: Edits, file_format: str) -> None:
        super().edit(edits, file_format)
        edits.change("positions", lambda table: floats_of(table).reshape(-1, self.hidden_size))

    def positions(self, g: Graph) -> Rows:
        return g.position_rows("positions", 2 * self.table_rows)


class Gemma4(Gemma4Base):
    vision_type = "gemma4_vision"
    defaults: ClassVar[dict[str, Any]] = {
        "hidden_size": 768,
        "num_hidden_layers": 16,
        "num_attention_heads": 12,
        "head_dim": 64,
        "patch_size": 16,
        "hidden_activation": "gelu_pytorch_tanh",
    }
    float_matrices = ("patches", "standardize")

    def __init__(self, settings: TowerSettings) -> None:
        super().__init__(settings)
        vision = settings.vision
        self.read_sizes(vision)
        self.merge_size = self.pooling_size
        self.epsilon = vision.number("rms_norm_eps", 1e-6)
        self.activation = activation_named(vision, "hidden_activation")
        self.table_rows = vision.count("position_embedding_size", 10240)
        frequencies = rope_frequencies(vision, self.heads.size, 100)[::2]
        self.rope = axial_rope(frequencies, frequencies, (WIDTH, HEIGHT))
        self.gain, self.offset = 2 * self.gain, 2 * self.offset - 1
        vision.allow("use_clipped_linears standardize max_position_embeddings global_head_dim")

    def edit(self, edits: Edits, file_format: str) -> None:
        super().edit(edits, file_format)
        # Each half of a head rotates by itself. With its two middle quarters swapped, one RoPE does both.
        order = np.arange(self.heads.size).reshape(4, -1)[[0, 2, 1, 3]].ravel()
        for name, heads in (("q", self.heads.queries), ("k", self.heads.kv_heads)):
            edits.cut(name, {name: np.arange(heads)[:, None] * self.heads.size + order})
            edits.cut(f"{name}_norm", {f"{name}_norm": order})
        edits.change(r"\w+\.\w+put_(min|max)", lambda bound: floats_of(bound).reshape(1).clip(-_LARGEST, _LARGEST))
        if {"standardize", "standardize_bias"} <= edits.tensors.keys():  # (x - bias) * scale, as a linear layer.
            scales = edits.tensors["standardize"]
            edits.change("standardize_bias", lambda bias: -floats_of(bias) * floats_of(scales()))
            edits.change("standardize", lambda scale: np.diag(floats_of(scale)))

    def forward(self, g: Graph, patches: Rows) -> Rows:
        size = self.heads.size
        h = g.linear(patches, "patches", self.hidden_size) + self.positions(g)
        for _ in g.layers(self.layers):
            x = g.rms_norm(h, "attention_norm")
            q, k, v = (_clipped_linear(g, x, name) for name in "qkv")
            q = g.rope(g.rms_norm(q, "q_norm", group=size), self.rope)
            k = g.rope(g.rms_norm(k, "k_norm", group=size), self.rope)
            mixed = g.attention(q, k, g.rms_norm(v, None, group=size), self.heads, scale=1)
            h += g.rms_norm(_clipped_linear(g, mixed, "o"), "attention_out_norm")
            x = g.rms_norm(h, "mlp_norm")
            gated = g.glu(_clipped_linear(g, x, "gate"), _clipped_linear(g, x, "up"), self.activation)
            h += g.rms_norm(_clipped_linear(g, gated, "down"), "mlp_out_norm")
            h = g.scale(h, "scale") if g.has("scale") else h
        pooled = g.scale(g.merge(h, self.merge_size**2, averages=True), self.hidden_size**0.5)
        pooled = g.linear(pooled, "standardize", self.hidden_size) if g.has("standardize") else pooled
        return g.linear(g.rms_norm(pooled, None), "projector", self.text_width)


def _clipped_linear(g: Graph, x: Rows, name: str) -> Rows:
    if not g.has(f"{name}.input_min"):
        return g.linear(x, name)
    return g.clamp(g.linear(g.clamp(x, f"{name}.input"), name), f"{name}.output")


class Gemma4Unified(Gemma4Base):
    """It has no layers. Large patches go almost straight into the language model."""

    vision_type = "gemma4_unified_vision"
    bidirectional_types = (SLIDING, FULL)
    epsilon = 1e-5  # Of its LayerNorms.

    def __init__(self, settings: TowerSettings) -> None:
        super().__init__(settings)
        vision = settings.vision
        self.hidden_size = vision.count("mm_embed_dim", 3840, maximum=checks.MAX_INPUTS)
        self.patch_size = vision.count("patch_size", 16, maximum=64) * self.pooling_size
        self.table_rows = vision.count("mm_posemb_size", 1120)
        self.projector_epsilon = vision.number("rms_norm_eps", 1e-6)
        vision.require("model_patch_size", self.patch_size)
        vision.allow("output_proj_dims num_soft_tokens")

    def edit(self, edits: Edits, file_format: str) -> None:
        def channels_last(tensor: Any) -> Floats:
            floats = floats_of(tensor)
            return floats.reshape(*floats.shape[:-1], CHANNELS, -1).swapaxes(-1, -2).reshape(floats.shape)

        if file_format == "safetensors":
            edits.change("positions", lambda table: floats_of(table).swapaxes(0, 1))
        else:
            edits.change(r"patches|patch_norm\.1(_bias)?", channels_last)
        super().edit(edits, file_format)

    def forward(self, g: Graph, patches: Rows) -> Rows:
        x = g.linear(g.layer_norm(patches, "patch_norm.1"), "patches", self.hidden_size)
        h = g.layer_norm(x, "patch_norm.2") + self.positions(g)
        list(g.layers(0))
        normed = g.rms_norm(g.layer_norm(h, "patch_norm.3"), None, epsilon=self.projector_epsilon)
        return g.linear(normed, "projector", self.text_width)
