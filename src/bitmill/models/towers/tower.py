"""What every vision tower has: its processor's settings, the text that stands for an image, and a forward function.

A processor cuts an image into crops, which the tower sees one at a time. A crop is a grid of patches, and a square
block of patches becomes one token.
"""

from __future__ import annotations

import abc
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bitmill.base import checks
from bitmill.base.config import Config
from bitmill.base.image_input import Size
from bitmill.graph.operations import Rope, Rows
from bitmill.graph.recording import Graph
from bitmill.graph.roles import Role
from bitmill.kernels.rowwise.activation import Activation
from bitmill.models.decimals import exp, log
from bitmill.models.edits import Edits, floats_of
from bitmill.models.family import MAX_HEADS, MAX_LAYERS, checked_heads
from bitmill.models.transformer import Transformer
from bitmill.quant.floats import Floats

if TYPE_CHECKING:
    from PIL.Image import Image

Pixels = NDArray[np.uint8]  # [y][x][channel]
Coordinates = NDArray[np.int64]  # The row, or the column, of each patch.

MAX_PATCHES = 1 << 17  # Of one crop.
MAX_SIDE = 1 << 14  # In pixels, of what a processor's settings ask for.
CHANNELS = 3
HEIGHT, WIDTH = 1, 2  # Among RoPE's axes.
LANCZOS, BILINEAR, BICUBIC = 1, 2, 3  # Pillow's numbers, which the settings use.
CLIP_MEAN = [0.48145466, 0.4578275, 0.40821073]
CLIP_STD = [0.26862954, 0.26130258, 0.27577711]
_HARMLESS = """
    *_type processor_class auto_map do_convert_rgb do_pad pad_size data_format input_data_format default_to_square
    device return_* disable_grouping crop_size image_seq_len* patch_size *video* audio* feature_extractor
    *_token *_token_id max_*_tokens_per_* transformers_version
"""


class TowerSettings(NamedTuple):
    model: Config  # The keys around the two sections of config.json.
    vision: Config
    processor: Config
    text: Transformer
    max_tokens: int | None  # For one image.


class Tower(abc.ABC):
    vision_type: ClassVar[str]  # transformers' model_type of the tower alone.
    defaults: ClassVar[dict[str, Any]] = {}
    processor_defaults: ClassVar[dict[str, Any]] = {}
    float_matrices: ClassVar[tuple[str, ...]] = ("patches",)  # Rounding their inputs would lose too much.

    marker: ClassVar[str]  # What a chat template writes for an image.
    in_text: ClassVar[str]  # The marker and what goes around it, for a template that knows no images.
    placeholder: ClassVar[str]  # The token in whose place each row of features goes.
    has_mrope: ClassVar[bool] = False  # Whether an image's tokens have rows and columns as their positions.

    epsilon: float
    patch_size: int
    merge_size = 1  # The side of a block, in patches.
    window_size = 0  # The side of a window, in blocks. The `window_layers` attend only within windows.
    window_layers: frozenset[int] = frozenset()
    bidirectional_layers: frozenset[int] = frozenset()  # Of the language model, where a crop's tokens see each other.
    output_matrices: tuple[str, ...] = ("projector",)  # They write the language model's residual stream.

    def __init__(self, settings: TowerSettings) -> None:
        self.source = settings.vision.source
        self.text_width = settings.text.hidden_size
        for key in ("num_channels", "in_channels", "in_chans"):
            settings.vision.require(key, CHANNELS)
        self._read_colours(settings.processor.with_defaults(self.processor_defaults))

    def read_sizes(self, vision: Config, layers: str = "num_hidden_layers", heads: str = "num_attention_heads") -> None:
        self.hidden_size = vision.count("hidden_size", maximum=checks.MAX_INPUTS)
        self.layers = vision.count(layers, maximum=MAX_LAYERS)
        queries = vision.count(heads, maximum=MAX_HEADS)
        kv_heads = vision.count("num_key_value_heads", queries)
        self.heads = checked_heads(vision, queries, kv_heads, vision.count("head_dim", self.hidden_size // queries))
        self.patch_size = vision.count("patch_size", maximum=64)

    # From an image to crops

    @property
    def block_pixels(self) -> int:
        return self.patch_size * self.merge_size

    @abc.abstractmethod
    def resized(self, size: Size) -> Size:
        """Returns the size to which the processor scales an image."""

    def crop_sizes(self, size: Size) -> list[Size]:
        return [self.resized(size)]

    def crops(self, image: Image) -> list[Pixels]:
        return [np.asarray(image.resize(self.resized(Size(*image.size)), self.resample))]

    def blocks(self, crop: Size) -> Size:
        return Size(crop.width // self.block_pixels, crop.height // self.block_pixels)

    def tokens(self, crop: Size) -> int:
        blocks = self.blocks(crop)
        return blocks.width * blocks.height

    @abc.abstractmethod
    def text_of(self, size: Size) -> str:
        """Returns what takes the marker's place, for an image of this size."""

    # From a crop to features

    def position_rows(self, table: Floats, y: Coordinates, x: Coordinates) -> Floats:
        """Returns the learned embedding of each patch's position."""
        raise NotImplementedError

    def edit(self, edits: Edits, file_format: str) -> None:
        """`file_format` is "safetensors", "llama.cpp" or "ollama"."""
        edits.change("patches", self._patch_matrix)

    def graph(self, tensors: Collection[str]) -> Graph:
        """Refuses a checkpoint with these tensors, if it lacks one or has one too many."""
        sizes = {"vocabulary": 1, "hidden_size": self.hidden_size, "context": MAX_PATCHES}
        g = Graph(self.source, tensors, **sizes, epsilon=self.epsilon, is_causal=False, predicts=False)
        self.forward(g, g.input_hidden_states(CHANNELS * self.patch_size**2))
        g.finish(lambda name: Role.CLASSIFIER if name in self.float_matrices else Role.MLP)
        return g

    @abc.abstractmethod
    def forward(self, g: Graph, patches: Rows) -> Rows:
        """Its output has a row for each block. Columns past the language model's width are for its first layers."""

    def attention(self, g: Graph, x: Rows, rope: Rope | None = None) -> Rows:
        q, k, v = (g.linear(x, name) for name in "qkv")
        if rope:
            q, k = g.rope(q, rope), g.rope(k, rope)
        return g.linear(g.attention(q, k, v, self.heads), "o")

    def mlp(self, g: Graph, x: Rows, activation: Activation, stem: str = "", width: int | None = None) -> Rows:
        return g.linear(g.activate(g.linear(x, f"{stem}up"), activation.name), f"{stem}down", width)

    def gated_mlp(self, g: Graph, x: Rows, activation: Activation) -> Rows:
        return g.linear(g.glu(g.linear(x, "gate"), g.linear(x, "up"), activation), "down")

    def _patch_matrix(self, weights: Any) -> Floats:
        """Returns [output][y, x, channel]. A still image is the same in all frames, so their weights add up."""
        floats = floats_of(weights)
        side = self.patch_size
        if floats.ndim > 2 and floats.shape[-1] == CHANNELS != side:  # MLX has the channels last.
            return floats.reshape(self.hidden_size, -1, side * side * CHANNELS).sum(1)  # type: ignore[no-any-return]
        if floats.ndim > 2:
            floats = floats.reshape(self.hidden_size, CHANNELS, -1, side, side).sum(2).transpose(0, 2, 3, 1)
        return floats.reshape(len(floats), -1)

    def _read_colours(self, processor: Config) -> None:
        """The tower takes a pixel's value times `gain`, plus `offset`."""
        self.resample = processor.count("resample", BICUBIC, minimum=0, maximum=5)
        rescale = processor.number("rescale_factor", 1 / 255)
        mean, std = (processor.get(key, list, [0.5] * CHANNELS) for key in ("image_mean", "image_std"))
        if not processor.get("do_normalize", bool, True):
            mean, std = [0] * CHANNELS, [1] * CHANNELS
        are_numbers = all(isinstance(each, int | float) and abs(each) < 1e6 for each in mean + std)
        if len(mean) != CHANNELS or len(std) != CHANNELS or not are_numbers or min(std) < 1e-6:
            raise processor.refuse(f"image_mean and image_std must be {CHANNELS} numbers each, the second positive.")
        self.gain = ((rescale if processor.get("do_rescale", bool, True) else 1) / np.array(std)).astype(np.float32)
        self.offset = (-np.array(mean) / np.array(std)).astype(np.float32)
        processor.require("do_resize", True)
        processor.require("do_center_crop", False)
        processor.allow(_HARMLESS)


def rope_frequencies(vision: Config, head_size: int, theta: float) -> list[float]:
    """Returns a frequency for each pair of a head's dimensions."""
    parameters = vision.section("rope_parameters")
    base = parameters.number("rope_theta", vision.number("rope_theta", theta), minimum=2)
    parameters.require("rope_type", "default", "axial")
    parameters.finish()
    if head_size % 4:
        raise vision.refuse("the vision tower's head size must be a multiple of 4.")
    return [exp(-log(base) * dimension / head_size) for dimension in range(0, head_size, 2)]


def axial_rope(first: list[float], second: list[float], axes: tuple[int, int] = (HEIGHT, WIDTH)) -> Rope:
    """The first half of a head's pairs follows one axis, and the second half the other."""
    return Rope(4 * len(first), (*first, *second), axes=tuple(axis for axis in axes for _ in first))
