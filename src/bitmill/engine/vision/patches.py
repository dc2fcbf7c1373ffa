"""A crop as rows of patches, in an order in which each block, and each window, is one run of rows."""

import numpy as np
from numpy.typing import NDArray

from bitmill.base.image_input import Size
from bitmill.models.towers.tower import CHANNELS, Pixels, Tower
from bitmill.quant.floats import Floats


class Patches:
    def __init__(self, tower: Tower, pixels: Pixels) -> None:
        self._tower = tower
        self._pixels = pixels
        self._blocks = blocks = tower.blocks(Size(pixels.shape[1], pixels.shape[0]))
        merge = tower.merge_size
        row, column = np.divmod(np.arange(blocks.width * blocks.height), blocks.width)
        side = tower.window_size or max(blocks)
        windows = row // side * blocks.width + column // side
        self._order = np.argsort(windows, kind="stable")  # Of the blocks.
        self.window_lengths: list[int] = (np.unique_counts(windows).counts * merge**2).tolist()
        down, across = np.divmod(np.arange(merge**2), merge)
        self.y = (row[self._order, None] * merge + down).ravel()
        self.x = (column[self._order, None] * merge + across).ravel()
        self.count = len(self.y)

    @property
    def positions(self) -> NDArray[np.int64]:
        """[patch][time, height, width]"""
        return np.stack([np.zeros_like(self.y), self.y, self.x], axis=1)

    def rows(self) -> Floats:
        """[patch][y, x, channel], normalized."""
        tower = self._tower
        side = tower.patch_size
        width, height = (count * tower.merge_size for count in self._blocks)
        grid = self._pixels[: height * side, : width * side].reshape(height, side, width, side * CHANNELS)
        rows: Floats = grid[self.y, :, self.x].reshape(self.count, -1) * np.tile(tower.gain, side**2)
        rows += np.tile(tower.offset, side**2)
        return rows

    def in_reading_order(self, by_block: Floats) -> Floats:
        return by_block[np.argsort(self._order)]
