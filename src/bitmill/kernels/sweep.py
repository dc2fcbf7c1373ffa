"""The loops around a matrix kernel: over rows, over inputs, and over a band of tiles.

    for a few rows at a time:
        for each band of tiles that lie far apart:
            for each run of inputs:
                for each tile of the band:  totals += weights * activations

One stream of reads does not fill the memory bus, and a band is several. With many rows, it also
lets each run of activations serve several tiles while it is in the nearest cache.
"""

from collections.abc import Callable
from dataclasses import dataclass

from bitmill.kernels.layout import TILE, Layout
from bitmill.kernels.reader import Reader, Weights
from bitmill.kernels.records import Matrix, Product
from bitmill.simd.builder import Builder
from bitmill.simd.types import F32, FLOATS, I64
from bitmill.simd.values import Value

BAND = 3  # Four are no faster, and slower where two threads share a core.


@dataclass(frozen=True)
class Sweep:
    layout: Layout
    most_rows: int
    turn: int  # How many inputs a tile takes before the band's next one.
    turn_bytes: int  # Of a row's activations.
    accumulate: Callable[[Builder, Reader, list[Value], Value], None]  # (weights, each row's activations, totals)

    def run(self, b: Builder, product: Product, stop: Value) -> None:
        """Multiplies the product's rows up to `stop`. Each tile's totals[row][column] are followed by as many spare."""
        totals = b.stack(F32, BAND * 2 * self.most_rows * TILE)
        bands = (product.stop_tile - product.first_tile).ceil_div(BAND)
        by_height = {height: self._function(b, height) for height in range(1, self.most_rows + 1)}
        with b.loop(0, stop, self.most_rows) as first_row:
            rows = (stop - first_row).min(self.most_rows)
            with b.loop(product.first_tile, product.first_tile + bands) as lead:
                clear(b, totals, rows * (BAND * 2))
                for height, function in by_height.items():
                    with b.when(rows.eq(height)):
                        function(product.address, first_row, lead, bands, totals)
                finished = b.variable(totals)
                with b.loop(lead, product.stop_tile, bands) as tile:
                    store(b, product, tile, first_row, rows, finished.value)
                    finished.value += rows * (2 * TILE)

    def _function(self, outer: Builder, height: int) -> Value:
        b, address = outer.function()
        product = Product.parameter(b)
        first_row, lead, gap, totals = b.parameter(I64), b.parameter(I64), b.parameter(I64), b.parameter(FLOATS)
        matrix, stop_tile = Matrix(product.matrix), product.stop_tile
        weights = Weights(self.layout, matrix)
        rows = [product.prepared_row(b, first_row + row) for row in range(height)]
        with b.loop(0, matrix.padded_inputs // self.turn) as index:
            activations = [row + index * self.turn_bytes for row in rows]
            tile_totals = b.variable(totals)
            with b.loop(lead, stop_tile, gap) as tile:
                self.accumulate(b, Reader(weights, tile, index, self.turn), activations, tile_totals.value)
                tile_totals.value += 2 * height * TILE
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
