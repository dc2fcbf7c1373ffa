"""A tile's span as `dot` keeps it in a panel: a byte for each code, and a float for each side.

codes:  [four inputs][column][input]
sides:  [group][scale, zero or offset][column]
"""

from bitmill.kernels.layout import TILE, Layout
from bitmill.kernels.reader import Reader
from bitmill.simd.builder import Builder
from bitmill.simd.types import F32, U8, U32
from bitmill.simd.values import Value

_SCALE, _ZERO, _OFFSET = _SIDES = range(3)


class Unpacked:
    """It answers as the `Reader` that filled it."""

    def __init__(self, layout: Layout, address: Value) -> None:
        self.layout, self._codes, self._sides = layout, address.view(U32), (address + layout.span * TILE).view(F32)

    @staticmethod
    def nbytes(layout: Layout) -> int:
        return TILE * (layout.span + layout.span // layout.group * len(_SIDES) * F32.nbytes)

    def fill(self, b: Builder, reader: Reader) -> None:
        layout, lanes = self.layout, b.target.lanes
        with b.loop(0, TILE, lanes) as column:
            for k in range(0, layout.span, 4):
                reader.prefetch(k, column, lanes)
                self._quad(k, column).store(reader.quad(k, column, lanes).view(U32))
            for k in range(0, layout.span, layout.group):
                self._side(_SCALE, k, column).store(reader.scale(k, column, lanes))
                if layout.zeros:
                    self._side(_ZERO, k, column).store(reader.zero(k, column, lanes))
                if layout.offsets:
                    self._side(_OFFSET, k, column).store(reader.offset(k, column, lanes))

    def prefetch(self, k: int, strip: Value, columns: int) -> None:
        """A panel is in the cache already."""

    def quad(self, k: int, column: Value, lanes: int) -> Value:
        return self._quad(k, column).load(lanes).view(U8)

    def scale(self, k: int, column: Value, lanes: int) -> Value:
        return self._side(_SCALE, k, column).load(lanes)

    def zero(self, k: int, column: Value, lanes: int) -> Value:
        return self._side(_ZERO, k, column).load(lanes)

    def offset(self, k: int, column: Value, lanes: int) -> Value:
        return self._side(_OFFSET, k, column).load(lanes)

    def _quad(self, k: int, column: Value) -> Value:
        return self._codes + column + k // 4 * TILE

    def _side(self, side: int, k: int, column: Value) -> Value:
        return self._sides + column + (k // self.layout.group * len(_SIDES) + side) * TILE
