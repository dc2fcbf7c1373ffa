"""Some queries that share a KV head, over a run of pages. Each page is read from memory once for all of them."""

from collections.abc import Callable, Iterator
from functools import partial

from bitmill.kernels.attention.pages import PAGE, HeadPage, PageLayout, to_integers
from bitmill.kernels.attention.softmax import Softmax
from bitmill.kernels.matmul.accumulators import strip_vectors
from bitmill.simd.builder import Builder
from bitmill.simd.records import CACHE_LINE
from bitmill.simd.types import F32, I16, I32, I64, U8
from bitmill.simd.values import Value

_UNROLL = 8  # Dimensions or positions.
_STREAMS = 4


class Queries:
    """On the stack, as integers. They are of one sequence, and in the order of their positions."""

    def __init__(self, b: Builder, layout: PageLayout, count: Value) -> None:
        self._b = b
        self._layout = layout
        self._count = count
        self._stride = max(layout.padded_key, layout.padded_value, PAGE)
        self._integers = b.stack(I16, self.most(b) * self._stride)
        self._steps = b.stack(F32, self.most(b))
        self.positions = b.stack(I64, self.most(b))

    @staticmethod
    def most(b: Builder) -> int:
        return 4 * b.target.tuning.attention_tile.rows

    def set(self, query: Value, floats: Value, scale: Value, position: Value) -> None:
        integers = self._integers + query * self._stride
        self._steps[query] = to_integers(self._b, self._layout.key_size, floats, I16, integers) * scale
        self.positions[query] = position

    def attend(
        self,
        page: HeadPage,
        upcoming: HeadPage,
        first_position: Value,
        window: Value,
        adjust: Callable[[Value, Value], Value],
        results: Value,
    ) -> None:
        """Adds a page to each query's `Softmax` in `results`, and prefetches the upcoming one.

        `adjust(query, scores)` gives the page's scores as they are to count.
        """
        b = self._b
        layout = self._layout
        stride = self._stride
        height = b.target.tuning.attention_tile.rows
        level = b.target.tuning.deepest_prefetch
        products = b.stack(I32, height * stride)
        weights = b.stack(I16, height * stride)
        kept, totals = (b.stack(F32, height) for _ in range(2))
        multiply = _product_function(b, layout, stride)

        def each_row(rows: Value, first: Value, turn: int) -> Iterator[Value]:
            """Keeps memory busy during the softmax, with the first lines of the upcoming values."""
            with b.loop(0, rows) as row:
                with b.when(first.eq(0)):
                    lines = upcoming.values.view(U8) + (rows * turn + row) * CACHE_LINE
                    for stream in range(_STREAMS):
                        (lines + stream * (PAGE * layout.strip * layout.element.nbytes // _STREAMS)).prefetch(level)
                yield row

        with b.loop(0, self._count, height) as first:
            rows = (self._count - first).min(height)
            filled = (self.positions[first + rows - 1] + 1 - first_position).min(PAGE)
            queries = self._integers + first * stride
            with b.loop(0, filled, layout.strip) as strip:
                keys, ahead = (each.keys + strip * layout.padded_key for each in (page, upcoming))
                multiply(rows, queries, keys, first.eq(0).select(ahead, keys), layout.padded_key, products + strip)
            # Each part is one long chain of results. In loops of their own, several rows' chains overlap.
            for row in each_row(rows, first, 0):
                newest = self.positions[first + row] - first_position
                softmax = Softmax(layout, results, first + row)
                step = self._steps[first + row]
                kept[row] = softmax.score(
                    page, products + row * stride, step, newest, window, partial(adjust, first + row)
                )
            for row in each_row(rows, first, 1):
                totals[row] = Softmax(layout, results, first + row).weigh(page, products + row * stride, kept[row])
            for row in each_row(rows, first, 2):
                Softmax.round_weights(products + row * stride, totals[row], weights + row * stride)
            with b.loop(0, layout.padded_value, layout.strip) as strip:
                values, ahead = (each.values + strip * PAGE for each in (page, upcoming))
                multiply(rows, weights, values, first.eq(0).select(ahead, values), filled, products + strip)
            for line in range(0, 2 * PAGE, CACHE_LINE // F32.nbytes):
                (upcoming.key_steps + line).prefetch(level)
            with b.loop(0, rows) as row:
                Softmax(layout, results, first + row).add_values(products + row * stride, kept[row], totals[row])


def _product_function(outer: Builder, layout: PageLayout, stride: int) -> Value:
    """f(rows, left, strip, ahead, count, out): out[r] = sum over i below count of left[r][i] * strip[i], exactly."""
    b, address = outer.function()
    rows = b.parameter(I64)
    left = b.parameter(I16.pointer)
    strip = b.parameter(layout.element.pointer)
    ahead = b.parameter(layout.element.pointer)
    count = b.parameter(I64)
    out = b.parameter(I32.pointer)
    streams = [ahead + count * (layout.strip // _STREAMS * stream) for stream in range(_STREAMS)]
    target = b.target
    lanes = target.lanes
    tile = target.tuning.attention_tile
    for height in range(1, tile.rows + 1):
        vectors = strip_vectors(b, height, tile.rows, tile.vectors, layout.strip)
        with b.when(rows.eq(height)), b.loop(0, layout.strip, vectors * lanes) as column:
            sums = [[b.variable(b.constant(I32[lanes], 0)) for _ in range(vectors)] for _ in range(height)]
            with b.loop(0, count, _UNROLL) as first:
                corner = strip + (first * layout.strip + column * 2)
                factors = left + first
                # Several streams through the upcoming strip, as in `gemv`.
                offset = (first * layout.strip + column * _UNROLL) // _STREAMS
                lines = range(0, vectors * lanes * _UNROLL // _STREAMS, 8 * CACHE_LINE // layout.bits)
                places = [(stream, line) for line in lines for stream in range(_STREAMS)]
                for i in range(0, _UNROLL, 2):
                    for stream, element in places[len(places) * i // _UNROLL : len(places) * (i + 2) // _UNROLL]:
                        (streams[stream] + offset + element).prefetch(target.tuning.deepest_prefetch)
                    line = [
                        (corner + (i * layout.strip + 2 * v * lanes)).load(2 * lanes).to(I16) for v in range(vectors)
                    ]
                    for row in range(height):
                        pair = (factors + (row * stride + i)).load(2)
                        for total, pairs in zip(sums[row], line, strict=True):
                            total.value = target.pin(target.add_pair_products(total.value, pairs, pair))
            for row in range(height):
                for v, total in enumerate(sums[row]):
                    (out + column)[row * stride + v * lanes] = total.value
    return address
