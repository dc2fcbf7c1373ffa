"""SigLIP's tower, as SmolVLM, Idefics3 and Gemma 3 use it. It sees squares of one size."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from bitmill.base.image_input import Size
from bitmill.graph.operations import Rows
from bitmill.graph.recording import Graph
from bitmill.models.edits import Edits, floats_of
from bitmill.models.family import activation_named
from bitmill.models.towers.tower import BILINEAR, LANCZOS, MAX_SIDE, Coordinates, Pixels, Tower, TowerSettings
from bitmill.quant.floats import Floats

if TYPE_CHECKING:
    from PIL.Image import Image

_LONGEST_EDGE = 4096  # Idefics3's processor goes no further, whatever its settings say.


class Siglip(Tower):
    defaults: ClassVar[dict[str, Any]] = {
        "hidden_size": 768,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "image_size": 224,
        "patch_size": 16,
        "hidden_act": "gelu_pytorch_tanh",
        "layer_norm_eps": 1e-6,
    }

    def __init__(self, settings: TowerSettings) -> None:
        super().__init__(settings)
        vision = settings.vision
        self.read_sizes(vision)
        self.epsilon = vision.number("layer_norm_eps")
        self.activation = activation_named(vision, "hidden_act")
        side = vision.count("image_size", minimum=self.patch_size, maximum=256 * self.patch_size)
        self.square = Size(side, side)
        self.patches_per_side = side // self.patch_size

    def set_merge_size(self, settings: TowerSettings, merge_size: int) -> None:
        if not merge_size or self.patches_per_side % merge_size:
            raise settings.vision.refuse(f"{self.patches_per_side} patches on a side do not make whole tokens.")
        self.merge_size = merge_size
        if settings.max_tokens and settings.max_tokens < self.tokens(self.square):
            raise ValueError(f"max_image_tokens must be at least {self.tokens(self.square)} for this model.")

    def position_rows(self, table: Floats, y: Coordinates, x: Coordinates) -> Floats:
        return table.take(y * self.patches_per_side + x, axis=0)

    def encode(self, g: Graph, patches: Rows) -> Rows:
        h = g.linear(patches, "patches", self.hidden_size) + g.position_rows("positions", self.patches_per_side**2)
        for _ in g.layers(self.layers):
            h += self.attention(g, g.layer_norm(h, "attention_norm"))
            h += self.mlp(g, g.layer_norm(h, "mlp_norm"), self.activation)
        return g.layer_norm(h, "norm")


class Idefics3(Siglip):
    """An image is a grid of squares, and then the whole of it as one more."""

    vision_type = "idefics3_vision"
    defaults = Siglip.defaults | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}
    processor_defaults = {"resample": LANCZOS}
    marker = in_text = placeholder = "<image>"

    def __init__(self, settings: TowerSettings) -> None:
        super().__init__(settings)
        processor = settings.processor
        self.set_merge_size(settings, settings.model.count("scale_factor", 2))
        side = self.square.width
        processor.require("max_image_size", {"longest_edge": side})
        self.longest_edge = processor.section("size").count("longest_edge", 4 * side, maximum=MAX_SIDE)
        self.splits = processor.get("do_image_splitting", bool, True)
        if settings.max_tokens:
            squares_per_side = math.isqrt(settings.max_tokens // self.tokens(self.square) - 1)
            self.longest_edge = min(self.longest_edge, side * max(squares_per_side, 1))

    def resized(self, size: Size) -> Size:
        """Its longer side is scaled to `longest_edge`, and then both are stretched to whole squares."""
        if not self.splits:
            return self.square
        side = self.square.width
        scaled = self._scaled(size)
        longer = math.ceil(max(scaled) / side) * side
        return _like(scaled, longer, max(math.ceil(_shorter_side(scaled, longer) / side), 1) * side)

    def crop_sizes(self, size: Size) -> list[Size]:
        columns, rows = self._grid(size)
        return [self.square] * (columns * rows + 1)

    def crops(self, image: Image) -> list[Pixels]:
        size = Size(*image.size)
        side = self.square.width
        columns, rows = self._grid(size)
        whole = image.resize(self._scaled(size), self.resample).resize(self.resized(size), self.resample)
        bands = np.split(np.asarray(whole), rows) if rows else []
        squares = [band[:, column * side : (column + 1) * side] for band in bands for column in range(columns)]
        return [*squares, np.asarray(whole.resize(self.square, self.resample))]

    def text_of(self, size: Size) -> str:
        columns, rows = self._grid(size)
        around = "<fake_token_around_image>"
        square = self.placeholder * self.tokens(self.square)
        lines = [
            "".join(f"{around}<row_{row + 1}_col_{column + 1}>{square}" for column in range(columns)) + "\n"
            for row in range(rows)
        ]
        return "".join(lines) + "\n" * bool(lines) + f"{around}<global-img>{square}{around}"

    def forward(self, g: Graph, patches: Rows) -> Rows:
        return g.linear(g.merge(self.encode(g, patches), self.merge_size**2), "projector", self.text_width)

    def _scaled(self, size: Size) -> Size:
        shorter = _shorter_side(size, self.longest_edge)
        scaled = _like(size, self.longest_edge, max(shorter + shorter % 2, 1))
        if max(scaled) > _LONGEST_EDGE:
            return _like(scaled, _LONGEST_EDGE, max(_shorter_side(scaled, _LONGEST_EDGE), 1))
        return scaled

    def _grid(self, size: Size) -> Size:
        """An image that is one square has no grid."""
        width, height = (pixels // self.square.width for pixels in self.resized(size))
        return Size(0, 0) if width == height == 1 else Size(width, height)


def _shorter_side(shape: Size, longer: int) -> int:
    """Rounds as the processor does."""
    ratio = shape.width / shape.height
    return int(longer / ratio if shape.width >= shape.height else longer * ratio)


def _like(shape: Size, longer: int, shorter: int) -> Size:
    return Size(longer, shorter) if shape.width >= shape.height else Size(shorter, longer)


class Gemma3(Siglip):
    """An image is stretched to one square, and each block of its patches is averaged."""

    vision_type = "siglip_vision_model"
    processor_defaults = {"resample": BILINEAR}
    marker = in_text = "<start_of_image>"
    placeholder = "<pad>"  # GGUF files lack the model's own.

    def __init__(self, settings: TowerSettings) -> None:
        super().__init__(settings)
        tokens_per_side = math.isqrt(settings.model.count("mm_tokens_per_image", 256))
        self.set_merge_size(settings, self.patches_per_side // tokens_per_side)
        self.bidirectional_layers = frozenset(range(settings.text.layers))
        settings.vision.allow("vision_use_head")
        settings.processor.require("size", self.square._asdict())
        settings.processor.require("do_pan_and_scan", False)
        settings.processor.allow("pan_and_scan_*")

    def resized(self, size: Size) -> Size:
        return self.square

    def text_of(self, size: Size) -> str:
        return f"\n\n<start_of_image>{self.placeholder * self.tokens(self.square)}<end_of_image>\n\n"

    def edit(self, edits: Edits, file_format: str) -> None:
        super().edit(edits, file_format)
        edits.add_one("projector_norm")
        edits.change("projector", lambda weights: np.ascontiguousarray(floats_of(weights).T))

    def forward(self, g: Graph, patches: Rows) -> Rows:
        pooled = g.merge(self.encode(g, patches), self.merge_size**2, averages=True)
        return g.linear(g.rms_norm(pooled, "projector_norm"), "projector", self.text_width)
