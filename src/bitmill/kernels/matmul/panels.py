"""The loops around a matrix kernel for many rows, which share weights that are unpacked only once.

    for each tile:
        for each run of inputs:
            panel = its weights, unpacked on the stack
            for a few rows at a time:  accumulators += panel * activations

A kernel does the same arithmetic here as in `gemv`, and so gives the same bits.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from bitmill.kernels.matmul.accumulators import clear, store
from bitmill.kernels.matmul.layout import TILE, Layout
from bitmill.kernels.matmul.reader import Weights
from bitmill.kernels.matmul.records import Matrix, Product
from bitmill.simd.builder import Builder
from bitmill.simd.records import CACHE_LINE
from bitmill.simd.types import BYTES, F32, FLOATS, I64, U8
from bitmill.simd.values import Operand, Value

_ROWS = 144  # Their accumulators stay in the nearest cache, beside the panel.


@dataclass(frozen=True)
class Panels:
    layout: Layout
    heights: Sequence[int]  # The numbers of rows that may be taken at once. The last is the usual one.
    span_bytes: int  # Of a row's activations.
    unpacked_bytes: int  # Of a tile's span.
    unpack: Callable[[Builder, Weights, Value, Value, Value], None]  # (weights, tile, span index, where to)
    accumulate: Callable[[Builder, Value, list[Value], Value], None]  # (unpacked, each row's activations, accumulators)

    def run(self, b: Builder, product: Product, start: Operand) -> None:
        """Multiplies the product's rows from `start` on."""
        matrix = Matrix(product.matrix)
        tallest = self.heights[-1]
        weights = Weights(self.layout, matrix)
        spans = matrix.padded_inputs // self.layout.span
        most_spans = max(b.target.tuning.panel_bytes // self.unpacked_bytes, 1)
        panel = b.stack(U8, most_spans * self.unpacked_bytes)
        accumulators = b.stack(F32, _ROWS * TILE)
        addresses = b.stack(BYTES, _ROWS + tallest)
        by_height = {height: self._function(b, height) for height in self.heights}
        rows_per_pass = _even_part((product.rows - start).ceil_div(tallest), _ROWS // tallest) * tallest
        spans_per_panel = _even_part(spans, most_spans)

        with b.loop(start, product.rows, rows_per_pass) as first_row:
            rows = (product.rows - first_row).min(rows_per_pass)
            with b.loop(0, rows + tallest) as row:  # The spare ones are the next panel's first, to be prefetched.
                further = row // rows * spans_per_panel * self.span_bytes
                addresses[row] = product.packed_x_row(b, first_row + row % rows) + further
            with b.loop(product.first_tile, product.stop_tile) as tile:
                clear(b, accumulators, rows)
                with b.loop(0, spans.max(1), spans_per_panel) as first:  # With no inputs, there is still a bias.
                    count = (spans - first).min(spans_per_panel)
                    with b.loop(0, count) as span:
                        self.unpack(b, weights, tile, first + span, panel + span * self.unpacked_bytes)
                    with b.loop(0, rows, tallest) as row:
                        taken = (rows - row).min(tallest)
                        sums = accumulators + row * TILE
                        for height, function in by_height.items():
                            with b.when(taken.eq(height)):
                                function(panel, count, addresses + row, first * self.span_bytes, sums)
                        with b.when((first + count).eq(spans)):  # At once, so that other rows hide its cache misses.
                            store(b, product, tile, first_row + row, taken, sums)

    def _function(self, outer: Builder, height: int) -> Value:
        b, address = outer.function()
        panel = b.parameter()
        spans = b.parameter(I64)
        addresses = b.parameter(BYTES.pointer)
        offset = b.parameter(I64)
        accumulators = b.parameter(FLOATS)
        rows = [addresses[row] + offset for row in range(2 * height)]
        with b.loop(0, spans) as span:
            activations = [row + span * self.span_bytes for row in rows]
            for upcoming in activations[height:]:
                for line in range(0, self.span_bytes, CACHE_LINE):
                    (upcoming + line).prefetch()
            self.accumulate(b, panel + span * self.unpacked_bytes, activations[:height], accumulators)
        return address


def _even_part(total: Value, most: int) -> Value:
    """The size of a part, when `total` is cut about equally into the fewest parts of up to `most`."""
    return total.ceil_div(total.ceil_div(most).max(1)).max(1)
