"""The towers of Qwen2.5-VL, Qwen3-VL and Qwen3.5. They see an image whole, near its own size."""

import math
from typing import Any, ClassVar

import numpy as np

from bitmill.base.image_input import Size
from bitmill.graph.operations import Rows
from bitmill.graph.recording import Graph
from bitmill.kernels.rowwise.activation import Activation
from bitmill.models.edits import Edits, floats_of
from bitmill.models.family import activation_named
from bitmill.models.towers.tower import (
    CLIP_MEAN,
    CLIP_STD,
    MAX_PATCHES,
    Coordinates,
    Tower,
    TowerSettings,
    axial_rope,
    rope_frequencies,
)
from bitmill.quant.floats import Floats

_GELU = Activation("exact_gelu")


class Qwen(Tower):
    marker = placeholder = "<|image_pad|>"
    in_text = "<|vision_start|><|image_pad|><|vision_end|>"
    has_mrope = True
    epsilon = 1e-6
    output_matrices: tuple[str, ...] = ("merger.down",)
    default_pixels: ClassVar[tuple[int, int]]  # The fewest and the most, as its publisher's processor has them.

    def __init__(self, settings: TowerSettings) -> None:
        super().__init__(settings)
        vision = settings.vision
        processor = settings.processor
        self.read_sizes(vision, layers="depth", heads="num_heads")
        self.merge_size = vision.count("spatial_merge_size", 2, maximum=16)
        self.activation = activation_named(vision, "hidden_act")
        frequencies = rope_frequencies(vision, self.heads.size, 1e4)[::2]
        self.rope = axial_rope(frequencies, frequencies)
        size = processor.section("size")
        fewest, most = self.default_pixels
        fewest = processor.count("min_pixels", size.count("shortest_edge", size.count("min_pixels", fewest)))
        most = size.count("longest_edge", size.count("max_pixels", most, 1 << 40), 1 << 40)
        most = min(processor.count("max_pixels", most, 1 << 40), MAX_PATCHES * self.patch_size**2)
        self.max_pixels = min(most, settings.max_tokens * self.block_pixels**2) if settings.max_tokens else most
        self.min_pixels = min(fewest, self.max_pixels)
        vision.allow("temporal_patch_size tokens_per_second out_hidden_size")
        processor.require("merge_size", self.merge_size)
        processor.allow("temporal_patch_size")

    def resized(self, size: Size) -> Size:
        """The processor's `smart_resize`. That refuses an image over 200 times as long as wide, and this does not."""
        unit = self.block_pixels
        pixels = size.width * size.height
        blocks = [round(side / unit) for side in size]
        if math.prod(blocks) * unit**2 > self.max_pixels:
            blocks = [max(math.floor(side / math.sqrt(pixels / self.max_pixels) / unit), 1) for side in size]
        elif math.prod(blocks) * unit**2 < self.min_pixels:
            blocks = [math.ceil(side * math.sqrt(self.min_pixels / pixels) / unit) for side in size]
        longest = max(self.max_pixels // unit**2, 1)  # Only an image one block wide can pass this.
        return Size(*(min(count, longest) * unit for count in blocks))

    def text_of(self, size: Size) -> str:
        return self.placeholder * self.tokens(self.resized(size))

    def edit(self, edits: Edits, file_format: str) -> None:
        if second_frame := edits.tensors.pop("patches_of_second_frame", None):
            edits.change("patches", lambda first: floats_of(first) + floats_of(second_frame()))
        super().edit(edits, file_format)
        edits.split("qkv", **dict.fromkeys("qkv", self.hidden_size))

    def merger(self, g: Graph, blocks: Rows, stem: str = "merger.") -> Rows:
        return self.mlp(g, blocks, _GELU, stem, self.text_width)


class Qwen25(Qwen):
    vision_type = "qwen2_5_vl_vision"
    defaults: ClassVar[dict[str, Any]] = {
        "depth": 32,
        "hidden_size": 3584,
        "num_heads": 16,
        "patch_size": 14,
        "hidden_act": "silu",
        "window_size": 112,
        "fullatt_block_indexes": [7, 15, 23, 31],
    }
    processor_defaults = {"image_mean": CLIP_MEAN, "image_std": CLIP_STD}
    default_pixels = (56 * 56, 28 * 28 * 16384)

    def __init__(self, settings: TowerSettings) -> None:
        super().__init__(settings)
        vision = settings.vision
        self.window_size = vision.count("window_size", minimum=self.block_pixels) // self.block_pixels
        self.window_layers = frozenset(range(self.layers)) - set(vision.several("fullatt_block_indexes", int))

    def forward(self, g: Graph, patches: Rows) -> Rows:
        h = g.linear(patches, "patches", self.hidden_size)
        for _ in g.layers(self.layers):
            h += self.attention(g, g.rms_norm(h, "attention_norm"), self.rope)
            h += self.gated_mlp(g, g.rms_norm(h, "mlp_norm"), self.activation)
        return self.merger(g, g.merge(g.rms_norm(h, "norm"), self.merge_size**2))


class Qwen3(Qwen):
    """With DeepStack, the states after some layers are added to the language model's after its first layers."""

    vision_type = "qwen3_vl_vision"
    defaults: ClassVar[dict[str, Any]] = {
        "depth": 27,
        "hidden_size": 1152,
        "num_heads": 16,
        "patch_size": 16,
        "hidden_act": "gelu_pytorch_tanh",
        "num_position_embeddings": 2304,
        "deepstack_visual_indexes": [8, 16, 24],
    }
    default_pixels = (1 << 16, 1 << 24)

    def __init__(self, settings: TowerSettings) -> None:
        super().__init__(settings)
        self.table_side = math.isqrt(settings.vision.count("num_position_embeddings"))
        self.deepstack_layers = settings.vision.several("deepstack_visual_indexes", int)
        if not set(self.deepstack_layers) <= set(range(self.layers)):
            raise settings.vision.refuse(f"deepstack_visual_indexes must be among its {self.layers} layers.")
        self.output_matrices += tuple(f"deepstack.{index}.down" for index in range(len(self.deepstack_layers)))

    def position_rows(self, table: Floats, y: Coordinates, x: Coordinates) -> Floats:
        """The table is a square, which is stretched over the image bilinearly."""
        square = table.reshape(self.table_side, self.table_side, -1)
        stretched = _stretched(_stretched(square, y.max() + 1).swapaxes(0, 1), x.max() + 1)
        return stretched[x, y]

    def edit(self, edits: Edits, file_format: str) -> None:
        super().edit(edits, file_format)
        for index, layer in enumerate(self.deepstack_layers):  # llama.cpp numbers them by their layers.
            stem = f"deepstack_after.{layer}."
            for name in [name for name in edits.tensors if name.startswith(stem)]:
                edits.tensors[f"deepstack.{index}.{name.removeprefix(stem)}"] = edits.tensors.pop(name)

    def forward(self, g: Graph, patches: Rows) -> Rows:
        block = self.merge_size**2
        h = g.linear(patches, "patches", self.hidden_size) + g.position_rows("positions", self.table_side**2)
        states = []
        for _ in g.layers(self.layers):
            h += self.attention(g, g.layer_norm(h, "attention_norm"), self.rope)
            h += self.mlp(g, g.layer_norm(h, "mlp_norm"), self.activation)
            states.append(h)
        features = [self.merger(g, g.merge(g.layer_norm(h, "norm"), block))]
        for index, layer in enumerate(self.deepstack_layers):
            stem = f"deepstack.{index}."
            features.append(self.merger(g, g.layer_norm(g.merge(states[layer], block), f"{stem}norm"), stem))
        return g.concat(*features)


class Qwen35(Qwen3):
    defaults = Qwen3.defaults | {"deepstack_visual_indexes": []}


def _stretched(table: Floats, count: int) -> Floats:
    """Interpolates along the first axis. Both ends stay where they are."""
    places = np.linspace(0, len(table) - 1, count)
    below = places.astype(int)
    above = np.minimum(below + 1, len(table) - 1)
    share = (places - below).astype(np.float32)[:, None, None]
    between: Floats = table[below] * (1 - share) + table[above] * share
    return between
