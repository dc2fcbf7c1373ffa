"""`float`: float32 arithmetic on weights that are dequantized as they are needed.

    y[n] = sum over spans of (sum over the span's 64 inputs of ((code - zero) * scale) * x[k])

Summing in pieces keeps the error small at any K. A few rows take their weights straight from
registers. More rows share a panel of them on the stack. Both do the same operations in the same order.
"""

from collections.abc import Iterator

from bitmill.kernels import groups
from bitmill.kernels.layout import CHUNK, LARGEST_GROUP, TILE, Layout
from bitmill.kernels.reader import Reader, Weights
from bitmill.kernels.records import Matrix, Product
from bitmill.kernels.sweep import clear, store, strip_vectors, sweep
from bitmill.simd.builder import Builder, Variable
from bitmill.simd.records import CACHE_LINE
from bitmill.simd.types import BYTES, F32, FLOATS, I32, I64, U32
from bitmill.simd.values import Value

_SPAN = LARGEST_GROUP
_FEW_ROWS = 2
_ROWS_PER_PANEL = 144
_UNROLL = 4


def prepared_bytes(group: int) -> int:
    return 4 * group


def prepare(b: Builder, layout: Layout) -> None:
    group = layout.group
    with groups.each_group(b, group, prepared_bytes(group)) as (_, floats, out):
        out.view(F32).store(floats.load(group))


def multiply(b: Builder, layout: Layout) -> None:
    product = Product.parameter(b)
    with b.when(product.rows <= _FEW_ROWS):
        sweep(b, product, layout, _FEW_ROWS, prepared_bytes(_SPAN), _accumulate_from_registers)
    with b.when(product.rows > _FEW_ROWS):
        _multiply_by_panels(b, product, layout)


def dequantized(reader: Reader, column: Value, lanes: int) -> Iterator[Value]:
    """The weights of a chunk's inputs in turn."""
    layout = reader.layout
    if layout.coding.is_plain_float:
        yield from (reader.plain_float(k, column, lanes) for k in range(CHUNK))
        return
    for first in range(0, CHUNK, layout.group):
        scale, zero = reader.scale(first, column, lanes), reader.zero(first, column, lanes)
        offset = reader.offset(first, column, lanes) if layout.offsets else None
        for k in range(first, min(first + layout.group, CHUNK), 4):
            quad = reader.quad(k, column, lanes).view(U32)
            for byte in range(4):
                weight = ((quad.shifted(-8 * byte) & 0xFF).to(I32).to(F32) - zero) * scale
                yield weight if offset is None else weight + offset


class _Pieces:
    """The sums over one span, for a strip of columns."""

    def __init__(self, b: Builder, rows: int, vectors: int) -> None:
        self._target, zeros = b.target, b.constant(F32[b.target.lanes], 0)
        self._sums: list[list[Variable]] = [[b.variable(zeros) for _ in range(vectors)] for _ in range(rows)]

    def add(self, weights: list[Value], activations: list[Value]) -> None:
        for row, address in zip(self._sums, activations, strict=True):
            x = address.load().splat(self._target.lanes)
            for piece, weight in zip(row, weights, strict=True):
                piece.value = self._target.pin(self._target.fma(weight, x, piece.value))

    def flush(self, totals: Value) -> None:
        for index, row in enumerate(self._sums):
            for vector, piece in enumerate(row):
                running = totals + (index * TILE + vector * self._target.lanes)
                running.store(running.load(self._target.lanes) + piece.value)


def _accumulate_from_registers(
    b: Builder, weights: Weights, tile: Value, span: Value, rows: list[Value], totals: Value
) -> None:
    # Plain floats need no registers for unpacking, and need more sums in flight to keep up with memory.
    lanes = b.target.lanes
    vectors = min(4 if weights.layout.coding.is_plain_float else 2, TILE // lanes)
    with b.loop(0, TILE, vectors * lanes) as strip:
        pieces = _Pieces(b, len(rows), vectors)
        with b.loop(0, _SPAN // CHUNK) as chunk:
            reader = Reader(weights, tile, span * (_SPAN // CHUNK) + chunk, CHUNK)
            columns = [dequantized(reader, strip + vector * lanes, lanes) for vector in range(vectors)]
            activations = [row.view(F32) + chunk * CHUNK for row in rows]
            for k in range(CHUNK):
                if k % 4 == 0:
                    reader.prefetch(k, strip, vectors * lanes)
                pieces.add([next(column) for column in columns], [row + k for row in activations])
        pieces.flush(totals + strip)


def _multiply_by_panels(b: Builder, product: Product, layout: Layout) -> None:
    lanes, most_rows, matrix = b.target.lanes, b.target.float_tile.rows, Matrix(product.matrix)
    weights = Weights(layout, matrix)
    panel, totals = b.stack(F32, _SPAN * TILE), b.stack(F32, _ROWS_PER_PANEL * TILE)
    addresses = b.stack(BYTES, _ROWS_PER_PANEL + most_rows)
    by_height = [_panel_function(b, height + 1) for height in range(most_rows)]
    rows_per_pass = product.rows.ceil_div(product.rows.ceil_div(_ROWS_PER_PANEL))
    with b.loop(0, product.rows, rows_per_pass) as first_row:
        rows = (product.rows - first_row).min(rows_per_pass)
        with b.loop(0, rows + most_rows) as row:  # The spare ones are only prefetched.
            addresses[row] = product.prepared_row(b, first_row + row % rows)
        with b.loop(product.first_tile, product.stop_tile) as tile:
            clear(b, totals, rows)
            with b.loop(0, matrix.padded_inputs // _SPAN) as span:
                with b.loop(0, _SPAN // CHUNK) as chunk, b.loop(0, TILE, lanes) as column:
                    reader = Reader(weights, tile, span * (_SPAN // CHUNK) + chunk, CHUNK)
                    corner = panel + (chunk * CHUNK * TILE + column)
                    for k, weight in enumerate(dequantized(reader, column, lanes)):
                        if k % 4 == 0:
                            reader.prefetch(k, column, lanes)
                        corner[k * TILE] = weight
                with b.loop(0, rows, most_rows) as row:
                    for height, function in enumerate(by_height, 1):
                        with b.when((rows - row).min(most_rows).eq(height)):
                            function(panel, addresses + row, span * prepared_bytes(_SPAN), totals + row * TILE)
            store(b, product, tile, first_row, rows, totals)


def _panel_function(outer: Builder, height: int) -> Value:
    b, address = outer.function()
    panel, addresses, offset = b.parameter(FLOATS), b.parameter(BYTES.pointer), b.parameter(I64)
    totals, lanes, tile = b.parameter(FLOATS), b.target.lanes, b.target.float_tile
    rows = [(addresses[row] + offset).view(F32) for row in range(height)]
    with b.loop(height, 2 * height) as row:
        for line in range(0, prepared_bytes(_SPAN), CACHE_LINE):
            (addresses[row] + offset + line).prefetch()
    vectors = strip_vectors(b, height, tile.rows, tile.vectors)
    with b.loop(0, TILE, vectors * lanes) as strip:
        pieces = _Pieces(b, height, vectors)
        with b.loop(0, _SPAN, _UNROLL) as first:
            corner = panel + (first * TILE + strip)
            for k in range(_UNROLL):
                weights = [(corner + (k * TILE + vector * lanes)).load(lanes) for vector in range(vectors)]
                pieces.add(weights, [row + first + k for row in rows])
        pieces.flush(totals + strip)
    return address
