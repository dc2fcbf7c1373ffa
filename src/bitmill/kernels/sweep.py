"""The loops around a matrix kernel: over rows, over inputs, and over a band of tiles.

    for a few rows at a time:
        for each band of tiles that lie far apart:
            for each span of inputs:
                for each tile of the band:  totals += weights * activations

One stream of reads does not fill the memory bus, and a band is several. With many rows, it also
lets each span of activations serve several tiles while it is in the nearest cache.
"""

from collections.abc import Callable

from bitmill.kernels.layout import TILE, Layout
from bitmill.kernels.reader import Weights
from bitmill.kernels.records import Matrix, Product
from bitmill.simd.builder import Builder
from bitmill.simd.types import F32, FLOATS, I64
from bitmill.simd.values import Value

BAND = 3

# (builder, weights, tile, span index, each row's activations in that span, totals[row][column])
Accumulate = Callable[[Builder, Weights, Value, Value, list[Value], Value], None]


def sweep(
    b: Builder, product: Product, layout: Layout, most_rows: int, span_bytes: int, accumulate: Accumulate
) -> None:
    totals = b.stack(F32, BAND * most_rows * TILE)
    bands = (product.stop_tile - product.first_tile).ceil_div(BAND)
    by_height = [_band_function(b, layout, height + 1, span_bytes, accumulate) for height in range(most_rows)]
    with b.loop(0, product.rows, most_rows) as first_row:
        rows = (product.rows - first_row).min(most_rows)
        with b.loop(product.first_tile, product.first_tile + bands) as lead:
            clear(b, totals, rows * BAND)
            for height, function in enumerate(by_height, 1):
                with b.when(rows.eq(height)):
                    function(product.address, first_row, lead, bands, totals)
            finished = b.variable(totals)
            with b.loop(lead, product.stop_tile, bands) as tile:
                store(b, product, tile, first_row, rows, finished.value)
                finished.value += rows * TILE


def _band_function(outer: Builder, layout: Layout, height: int, span_bytes: int, accumulate: Accumulate) -> Value:
    b, address = outer.function()
    product = Product.parameter(b)
    first_row, lead, gap, totals = b.parameter(I64), b.parameter(I64), b.parameter(I64), b.parameter(FLOATS)
    matrix, stop_tile = Matrix(product.matrix), product.stop_tile
    weights = Weights(layout, matrix)
    rows = [product.prepared_row(b, first_row + row) for row in range(height)]
    with b.loop(0, matrix.padded_inputs // layout.span) as span:
        activations = [row + span * span_bytes for row in rows]
        tile_totals = b.variable(totals)
        with b.loop(lead, stop_tile, gap) as tile:
            accumulate(b, weights, tile, span, activations, tile_totals.value)
            tile_totals.value += height * TILE
    return address


def strip_vectors(b: Builder, height: int, most_rows: int, vectors: int) -> int:
    """How many vectors of columns to take at once. Far fewer rows leave registers for more."""
    return min(vectors << max((most_rows - 1) // height, 1).bit_length() - 1, TILE // b.target.lanes)


def clear(b: Builder, totals: Value, rows: Value) -> None:
    with b.loop(0, rows) as row:
        totals[row * TILE] = b.constant(F32[TILE], 0)


def store(b: Builder, product: Product, tile: Value, first_row: Value, rows: Value, totals: Value) -> None:
    """Writes a tile's real columns. This is the only place where a bias is added."""
    matrix, first_column = Matrix(product.matrix), tile * TILE
    bias, columns, stride = matrix.bias, matrix.outputs - first_column, product.output_stride
    corner = product.output + (first_row * stride + first_column)
    with b.loop(0, rows) as row:
        sums, out = totals + row * TILE, corner + row * stride
        with b.when(bias.ne(0)):
            sums.store(sums.load(TILE) + (bias + first_column).load(TILE))
        with b.when(columns >= TILE):
            out.store(sums.load(TILE))
        with b.when(columns < TILE), b.loop(0, columns) as column:
            out[column] = sums[column]
