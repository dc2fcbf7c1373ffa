"""Some queries that share a KV head, over a run of pages. Each page is read from memory once for all of them."""

from collections.abc import Callable, Iterator
from functools import partial

from bitmill.kernels.attention.pages import PAGE, HeadPage, PageLayout, to_integers
from bitmill.kernels.attention.prefetch import LEVEL, STREAMS, PagePrefetcher
from bitmill.kernels.attention.softmax import Softmax
from bitmill.kernels.matmul.accumulators import strip_vectors
from bitmill.simd.builder import Builder
from bitmill.simd.records import CACHE_LINE
from bitmill.simd.types import F32, I16, I32, I64
from bitmill.simd.values import Value

_UNROLL = 8  # Dimensions or positions.


class Queries:
    """Describes some queries on the stack, as integers.

    Those of one sequence are in the order of their positions.
    """

    def __init__(self, b: Builder, layout: PageLayout) -> None:
        self._b = b
        self._layout = layout
        self._stride = max(layout.padded_key, layout.padded_value, PAGE)
        self._integers = b.stack(I16, self.maximum(b) * self._stride)
        self._query_scales = b.stack(F32, self.maximum(b))
        self._last_seen = b.stack(I64, self.maximum(b))
        self._windows = b.stack(I64, self.maximum(b))

    @staticmethod
    def maximum(b: Builder) -> int:
        return 4 * b.target.tuning.attention_tile.rows

    def set(self, query: Value, floats: Value, scale: Value, last_seen: Value, window: Value) -> None:
        """The query sees `window` positions, which end with `last_seen`."""
        integers = self._integers + query * self._stride
        self._query_scales[query] = to_integers(self._b, self._layout.key_size, floats, I16, integers) * scale
        self._last_seen[query] = last_seen
        self._windows[query] = window

    def attend(
        self,
        taken: tuple[Value, Value],
        page: HeadPage,
        prefetcher: PagePrefetcher,
        first_position: Value,
        adjust: Callable[[Value, Value], Value],
        results: Value,
    ) -> None:
        """Adds a page to the `Softmax` in `results` of a range of queries, and prefetches as much of the upcoming ones.

        `adjust(query, scores)` gives the page's scores as they are to count.
        """
        b = self._b
        layout = self._layout
        start, stop = taken
        stride = self._stride
        height = b.target.tuning.attention_tile.rows
        products = b.stack(I32, height * stride)
        weights = b.stack(I16, height * stride)
        kept, totals = (b.stack(F32, height) for _ in range(2))
        multiply = _product_function(b, layout, stride)

        def each_row(rows: Value, first: Value, round_index: int) -> Iterator[Value]:
            """Keeps memory busy during the softmax."""
            with b.loop(0, rows) as row:
                with b.when(first.eq(start)):
                    prefetcher.prefetch(prefetcher.during_values + (rows * round_index + row) * CACHE_LINE)
                yield row

        with b.loop(start, stop, height) as first:
            rows = (stop - first).min(height)
            filled = (self._last_seen[first + rows - 1] + 1 - first_position).min(PAGE)
            queries = self._integers + first * stride
            with b.loop(0, filled, layout.strip) as strip:
                first_key = strip * layout.padded_key
                streams = prefetcher.streams(0, first_key)
                multiply(rows, queries, page.keys + first_key, layout.padded_key, products + strip, *streams)
            # Each part is one long chain of results. In loops of their own, several rows' chains overlap.
            for row in each_row(rows, first, 0):
                newest = self._last_seen[first + row] - first_position
                softmax = Softmax(layout, results, first + row)
                query_scale = self._query_scales[first + row]
                window = self._windows[first + row]
                kept[row] = softmax.score(
                    page, products + row * stride, query_scale, newest, window, partial(adjust, first + row)
                )
            for row in each_row(rows, first, 1):
                totals[row] = Softmax(layout, results, first + row).weigh(page, products + row * stride, kept[row])
            for row in each_row(rows, first, 2):
                Softmax.round_weights(products + row * stride, totals[row], weights + row * stride)
            with b.loop(0, layout.padded_value, layout.strip) as strip:
                streams = prefetcher.streams(prefetcher.during_values, strip * PAGE)
                multiply(rows, weights, page.values + strip * PAGE, filled, products + strip, *streams)
            prefetcher.prefetch_rest()
            with b.loop(0, rows) as row:
                Softmax(layout, results, first + row).add_values(products + row * stride, kept[row], totals[row])


def _product_function(outer: Builder, layout: PageLayout, stride: int) -> Value:
    """f(rows, left, strip, count, out, *streams): out[r] = sum over i below count of left[r][i] * strip[i], exactly.

    Meanwhile it prefetches as many bytes as it reads, from the streams in turn.
    """
    b, address = outer.function()
    rows = b.parameter(I64)
    left = b.parameter(I16.pointer)
    strip = b.parameter(layout.element.pointer)
    count = b.parameter(I64)
    out = b.parameter(I32.pointer)
    streams = [b.parameter(layout.element.pointer) for _ in range(STREAMS)]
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
                offset = (first * layout.strip + column * _UNROLL) // STREAMS
                lines = range(0, vectors * lanes * _UNROLL // STREAMS, 8 * CACHE_LINE // layout.bits)
                places = [(stream, line) for line in lines for stream in range(STREAMS)]
                for i in range(0, _UNROLL, 2):
                    for stream, element in places[len(places) * i // _UNROLL : len(places) * (i + 2) // _UNROLL]:
                        (streams[stream] + offset + element).prefetch(LEVEL)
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
