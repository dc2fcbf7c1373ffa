"""The images of one prompt: which of its positions each crop stands in, and what that changes for them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bitmill.base.image_input import Size
from bitmill.engine.kv_cache.block_keys import ImageSpan
from bitmill.engine.vision.tower_runner import TowerRunner
from bitmill.models.towers.tower import Pixels
from bitmill.quant.floats import Floats

Positions = NDArray[np.int64]


class Crop(NamedTuple):
    pixels: Pixels
    digest: bytes  # It stands for all that decides the crop's features.
    blocks: Size


@dataclass(frozen=True, eq=False)
class PlacedCrop:
    crop: Crop
    positions: Positions  # Of its tokens. Others may stand between them, such as the ends of its rows.
    start: int
    stop: int


class PromptImages:
    def __init__(self, runner: TowerRunner, crops: list[Crop], placeholders: Positions) -> None:
        """`placeholders` has the position of each token of each crop in turn."""
        self.runner = runner
        self.bidirectional_layers = runner.tower.bidirectional_layers
        ends = np.cumsum([crop.blocks.width * crop.blocks.height for crop in crops])
        owned = zip(crops, np.split(placeholders, ends[:-1]), strict=True)
        self.crops = [PlacedCrop(crop, own, int(own[0]), int(own[-1]) + 1) for crop, own in owned]
        self.stop = self.crops[-1].stop
        self._on_axes = self._mrope_positions() if runner.tower.has_mrope else None

    @property
    def nbytes(self) -> int:
        return sum(each.crop.pixels.nbytes for each in self.crops)

    @property
    def spans(self) -> tuple[ImageSpan, ...]:
        return tuple(ImageSpan(each.start, each.stop, each.crop.digest) for each in self.crops)

    def within(self, start: int, stop: int) -> list[PlacedCrop]:
        return [each for each in self.crops if each.start < stop and start < each.stop] if start < self.stop else []

    def chunk_end(self, start: int, stop: int) -> int:
        """Moves the end of a chunk out of a crop whose tokens all see each other."""
        cut = [each for each in self.within(stop - 1, stop) if stop < each.stop and self.bidirectional_layers]
        return stop if not cut else cut[0].start if cut[0].start > start else cut[0].stop

    def rope_positions(self, start: int, stop: int) -> Positions:
        """[position][time, height, width]"""
        own = np.arange(start, stop)[:, None].repeat(3, axis=1)
        if self._on_axes is not None:
            own += self._on_axes[self.stop, 0] - self.stop
            known = self._on_axes[start:stop]
            own[: len(known)] = known
        return own

    def _mrope_positions(self) -> Positions:
        """An image takes as many positions as its longer side has tokens. It covers one token past the last image."""
        positions = np.arange(self.stop + 1)[:, None].repeat(3, axis=1)
        for each in self.crops:
            count = len(each.positions)
            row, column = np.divmod(np.arange(count), each.crop.blocks.width)
            positions[each.positions] = positions[each.start] + np.stack([0 * row, row, column], axis=1)
            positions[each.stop :] -= count - max(each.crop.blocks)
        return positions


Features = dict[PlacedCrop, Floats]
