"""The cosines and sines of RoPE's angles.

They are summed from their series, because the bits of NumPy's own depend on the CPU.
"""

import math
import threading
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from bitmill.graph.operations import Rope
from bitmill.models import decimals
from bitmill.quant.floats import Floats

_POSITIONS_AT_ONCE = 256
_TERMS = 12  # Within half a rotation, the next is under 2e-12.


class CosSinCache:
    def __init__(self, ropes: Sequence[Rope]) -> None:
        self._ropes = ropes
        self._table: Floats = np.empty((0, sum(rope.dimensions for rope in ropes)), np.float32)
        self._filled = 0
        self._lock = threading.Lock()

    def up_to(self, length: int) -> Floats:
        """[position][rope][cosines, then sines], for at least so many positions."""
        with self._lock:
            for first in range(self._filled, length, _POSITIONS_AT_ONCE):
                stop = first + _POSITIONS_AT_ONCE
                if stop > len(self._table):
                    self._table = np.pad(self._table, [(0, stop), (0, 0)])
                if self._ropes:
                    self._table[first:stop] = np.hstack([_rows(rope, first, stop) for rope in self._ropes])
                self._filled = stop
            return self._table

    def on_axes(self, positions: NDArray[np.int64]) -> Floats:
        """Returns a row of the table for each [time, height, width]. Each pair takes the position on its own axis."""
        axes = [axis for rope in self._ropes for axis in 2 * (rope.axes or (0,) * len(rope.frequencies))]
        table = self.up_to(int(positions.max()) + 1)
        return np.ascontiguousarray(np.take_along_axis(table, positions[:, np.array(axes, int)], axis=0))


def _rows(rope: Rope, first: int, stop: int) -> NDArray[np.float64]:
    rotations = np.outer(np.arange(first, stop) - rope.delay, np.array(rope.frequencies) / math.tau)
    angles = (rotations - np.rint(rotations)) * math.tau
    squares = angles * angles
    cosines = sines = np.ones_like(angles)
    for n in range(2 * _TERMS, 0, -2):
        cosines = 1 - cosines * squares / (n * (n - 1))
        sines = 1 - sines * squares / (n * (n + 1))
    amplitudes = np.full((stop - first, 1), rope.amplitude)
    if rope.growth:
        periods, members = np.unique(np.arange(first, stop) // rope.period, return_inverse=True)
        amplitudes *= np.array([[1 + rope.growth * decimals.log(1 + each)] for each in periods.tolist()])[members]
    return np.hstack([cosines * amplitudes, sines * angles * amplitudes])
