"""A tile's span as `dot` keeps it in a panel: a byte for each code, and a float for each parameter.

codes:       [four inputs][column][input], as the tile primitive arranges them
parameters:  [group][scale, zero or offset][column]
"""

from bitmill.kernels.matmul.layout import TILE, Layout
from bitmill.kernels.matmul.reader import Reader
from bitmill.simd.builder import Builder
from bitmill.simd.tiles import DotTile
from bitmill.simd.types import F32, U8, U32
from bitmill.simd.values import Value

_SCALE, _ZERO, _OFFSET = _PARAMETERS = range(3)


class Unpacked:
    """It answers as the `Reader` that filled it."""

    def __init__(self, layout: Layout, address: Value) -> None:
        self.layout = layout
        self._codes = address.view(U32)
        self._parameters = (address + layout.span * TILE).view(F32)

    @staticmethod
    def nbytes(layout: Layout) -> int:
        return TILE * (layout.span + layout.span // layout.group * len(_PARAMETERS) * F32.nbytes)

    def fill(self, b: Builder, reader: Reader, primitive: type[DotTile]) -> None:
        layout = self.layout
        lanes = b.target.lanes
        with b.loop(0, TILE, lanes) as column:
            for k in range(0, layout.span, 4 * primitive.quads):
                for quad, codes in enumerate(reader.arranged(primitive, k, column, lanes)):
                    reader.prefetch(k + 4 * quad, column, lanes)
                    self._quad(k + 4 * quad, column).store(codes.view(U32))
            for k in range(0, layout.span, layout.group):
                self._parameter(_SCALE, k, column).store(reader.scale(k, column, lanes))
                if layout.zeros:
                    self._parameter(_ZERO, k, column).store(reader.zero(k, column, lanes))
                if layout.offsets:
                    self._parameter(_OFFSET, k, column).store(reader.offset(k, column, lanes))

    def prefetch(self, k: int, strip: Value, columns: int) -> None:
        """A panel is in the cache already."""

    def arranged(self, primitive: type[DotTile], k: int, column: Value, lanes: int) -> list[Value]:
        return [self._quad(k + 4 * quad, column).load(lanes).view(U8) for quad in range(primitive.quads)]

    def scale(self, k: int, column: Value, lanes: int) -> Value:
        return self._parameter(_SCALE, k, column).load(lanes)

    def zero(self, k: int, column: Value, lanes: int) -> Value:
        return self._parameter(_ZERO, k, column).load(lanes)

    def offset(self, k: int, column: Value, lanes: int) -> Value:
        return self._parameter(_OFFSET, k, column).load(lanes)

    def _quad(self, k: int, column: Value) -> Value:
        return self._codes + column + k // 4 * TILE

    def _parameter(self, parameter: int, k: int, column: Value) -> Value:
        return self._parameters + column + (k // self.layout.group * len(_PARAMETERS) + parameter) * TILE
