"""Pixtral's tower, as Ministral 3 and Mistral Small 3 use it. A token ends each row of an image."""

import math
from typing import Any, ClassVar

from bitmill.base.image_input import Size
from bitmill.graph.operations import Rows
from bitmill.graph.recording import Graph
from bitmill.models.edits import Edits, floats_of
from bitmill.models.family import activation_named
from bitmill.models.towers.tower import CLIP_MEAN, CLIP_STD, Tower, TowerSettings, axial_rope, rope_frequencies
from bitmill.quant.floats import Floats


class Pixtral(Tower):
    vision_type = "pixtral"
    defaults: ClassVar[dict[str, Any]] = {
        "hidden_size": 1024,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "image_size": 1024,
        "patch_size": 16,
        "hidden_act": "gelu",
    }
    processor_defaults = {"image_mean": CLIP_MEAN, "image_std": CLIP_STD}
    marker = in_text = placeholder = "[IMG]"
    epsilon = 1e-5
    output_matrices = ("merger.down",)

    def __init__(self, settings: TowerSettings) -> None:
        super().__init__(settings)
        vision = settings.vision
        model = settings.model.with_defaults({"projector_hidden_act": "gelu"})
        self.read_sizes(vision)
        self.merge_size = model.count("spatial_merge_size", 2, maximum=16)
        self.activation = activation_named(vision, "hidden_act")
        self.projector_activation = activation_named(model, "projector_hidden_act")
        self.projector_epsilon = settings.text.epsilon
        frequencies = rope_frequencies(vision, self.heads.size, 1e4)
        self.rope = axial_rope(frequencies[::2], frequencies[1::2])
        own = settings.processor.section("size").count(
            "longest_edge", vision.count("image_size"), 256 * self.patch_size
        )
        self.longest_edge = (
            min(own, math.isqrt(settings.max_tokens) * self.block_pixels) if settings.max_tokens else own
        )
        if model.get("vision_feature_layer", object, -1) not in (-1, self.layers):
            raise model.refuse("vision_feature_layer must be -1. bitmill takes only the tower's last layer.")
        settings.processor.require("spatial_merge_size", self.merge_size)

    def resized(self, size: Size) -> Size:
        ratio = max(max(size) / self.longest_edge, 1)
        unit = self.block_pixels
        return Size(*(max(math.ceil(math.floor(side / ratio) / unit), 1) * unit for side in size))

    def text_of(self, size: Size) -> str:
        blocks = self.blocks(self.resized(size))
        return "[IMG_BREAK]".join([self.placeholder * blocks.width] * blocks.height) + "[IMG_END]"

    def edit(self, edits: Edits, file_format: str) -> None:
        def by_patch(weights: Any) -> Floats:
            """The file has a block's patches side by side within each channel."""
            floats = floats_of(weights)
            return floats.reshape(len(floats), self.hidden_size, -1).swapaxes(1, 2).reshape(floats.shape)

        super().edit(edits, file_format)
        edits.change("merge", by_patch)
        for name in "qk" if file_format == "llama.cpp" else ():
            edits.unpair(name, self.heads.queries, self.heads.size, range(self.heads.size))

    def forward(self, g: Graph, patches: Rows) -> Rows:
        h = g.rms_norm(g.linear(patches, "patches", self.hidden_size), "patch_norm")
        for _ in g.layers(self.layers):
            h += self.attention(g, g.rms_norm(h, "attention_norm"), self.rope)
            h += self.gated_mlp(g, g.rms_norm(h, "mlp_norm"), self.activation)
        if g.has("merge"):
            blocks = g.merge(g.rms_norm(h, "norm", epsilon=self.projector_epsilon), self.merge_size**2)
            h = g.linear(blocks, "merge")
        return self.mlp(g, h, self.projector_activation, "merger.", self.text_width)
