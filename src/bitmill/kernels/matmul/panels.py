"""The loops around a matrix kernel for many rows, which share weights that are unpacked only once.

As in BLIS, a panel of weights stays in the first level of the cache while strips of a few rows pass it.

    for each pass, of as many rows as stay in the second level:
        for a tile or two at a time:
            for each run of inputs:
                panel = their weights, unpacked on the stack
                for each strip:  accumulators += panel * activations, while the next panel is prefetched

A kernel does the same arithmetic here as in `gemv`, and so gives the same bits.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from bitmill.kernels.matmul.accumulators import store
from bitmill.kernels.matmul.layout import TILE, Layout
from bitmill.kernels.matmul.reader import MatrixPointers, Reader
from bitmill.kernels.matmul.records import MatrixRecord, Product
from bitmill.simd.builder import Builder
from bitmill.simd.records import CACHE_LINE, Field, Record
from bitmill.simd.types import BYTES, F32, FLOATS, I64, U8
from bitmill.simd.values import Operand, Value

_MAX_ROWS = 288  # Of a pass.
_MIN_STRIPS = 24  # In a pass. With fewer, unpacking a panel would be much of the work.

# (weights, tile, span, where to, first column in the panel)
Unpack = Callable[[Builder, MatrixPointers, Value, Value, Value, Value], None]
# (a span of the panel, each row's activations, accumulators)
Accumulate = Callable[[Builder, Value, list[Value], Value], None]
# (the panel, its number of spans, each row's activations), ahead of a strip's calls of `Accumulate`
StartStrip = Callable[[Builder, Value, Value, list[Value]], None]


class _Panel(Record):
    """What the strips of one panel share."""

    unpacked = Field(BYTES)
    spans = Field()
    x_offset = Field()  # Of its first span in a packed row.
    is_first = Field()  # Whether the sums start from zero.
    output_stride = Field()
    output_scales = Field(FLOATS)  # These two are of its columns, or null.
    bias = Field(FLOATS)
    next_codes = Field(BYTES)  # The next codes to prefetch.
    prefetch_bytes = Field()  # Of each tile's codes, for each span that a strip multiplies.
    tile_bytes = Field()


@dataclass(frozen=True)
class Panels:
    layout: Layout
    heights: Sequence[int]  # The numbers of rows that a strip may have, rising. Others are rounded up.
    tiles: int  # Side by side in a panel.
    span_bytes: int  # Of a row's activations.
    unpacked_bytes: int  # Of a panel's span.
    unpack: Unpack
    accumulate: Accumulate
    in_registers: bool = False  # Whether the accumulators fit there, beside the sums.
    start_strip: StartStrip | None = None

    @property
    def width(self) -> int:
        return self.tiles * TILE

    def run(self, b: Builder, product: Product, start: Operand) -> None:
        """Multiplies the product's rows from `start` on."""
        loops = _Loops(b, self, product)
        tallest = self.heights[-1]
        row_bytes = loops.spans.max(1) * self.span_bytes
        strips_in_cache = b.constant(I64, b.target.tuning.activation_bytes // tallest) // row_bytes
        max_strips = strips_in_cache.max(_MIN_STRIPS).min(_MAX_ROWS // tallest)
        rows_per_pass = _even_part((product.rows - start).ceil_div(tallest), max_strips) * tallest
        with b.loop(start, product.rows, rows_per_pass) as first_row:
            loops.run_pass(first_row, (product.rows - first_row).min(rows_per_pass))


def spans_in_panel(b: Builder, unpacked_bytes: int) -> int:
    """Returns the most spans of this size that a panel holds."""
    return max(b.target.tuning.panel_bytes // unpacked_bytes, 1)


class _Loops:
    """The stack memory of `Panels.run`, and its loops from the outside in."""

    def __init__(self, b: Builder, panels: Panels, product: Product) -> None:
        self._b = b
        self._panels = panels
        self._product = product
        self._matrix = MatrixRecord(product.matrix)
        self._weights = MatrixPointers(panels.layout, self._matrix)
        self._tallest = panels.heights[-1]
        self.spans = self._matrix.padded_inputs // panels.layout.span
        max_spans = spans_in_panel(b, panels.unpacked_bytes)
        self._spans_per_panel = _even_part(self.spans, max_spans)
        unpacked = b.stack(U8, max_spans * panels.unpacked_bytes)
        self._panel = _Panel.on_stack(
            b, unpacked=unpacked, tile_bytes=self._weights.tile_bytes, output_stride=product.output_stride
        )
        self._accumulators = b.stack(F32, _MAX_ROWS * panels.width)
        self._row_addresses = b.stack(BYTES, _MAX_ROWS + self._tallest)
        self._strip_functions = {height: _strip_function(b, panels, height) for height in panels.heights}

    def run_pass(self, first_row: Value, rows: Value) -> None:
        b = self._b
        panels = self._panels
        product = self._product
        matrix = self._matrix
        self._list_rows(first_row, rows)
        span_codes = b.constant(I64, panels.layout.code_bytes(panels.layout.span))
        self._panel.prefetch_bytes = span_codes.ceil_div(rows.ceil_div(self._tallest))
        with b.loop(product.first_tile, product.stop_tile, panels.tiles) as tile:
            in_stack = matrix.first_column(tile)
            self._panel.output_scales = matrix.output_scales.ne(0).select(matrix.output_scales + in_stack, 0)
            self._panel.bias = matrix.bias.ne(0).select(matrix.bias + in_stack, 0)
            # With no inputs, there is still a bias to write.
            with b.loop(0, self.spans.max(1), self._spans_per_panel) as first_span:
                is_last = first_span + self._spans_per_panel >= self.spans
                self._unpack_panel(tile, first_span, is_last)
                self._multiply_strips(tile, first_row, rows, is_last)

    def _list_rows(self, first_row: Value, rows: Value) -> None:
        """Lists each packed row's address. The last row fills its strip up."""
        b = self._b
        addresses = self._row_addresses
        whole_rows = rows.ceil_div(self._tallest) * self._tallest
        with b.loop(0, whole_rows) as row:
            addresses[row] = self._product.packed_x_row(b, first_row + row.min(rows - 1))
        with b.loop(0, self._tallest) as row:  # After the last strip comes the next panel's first, to be prefetched.
            addresses[whole_rows + row] = addresses[row] + self._spans_per_panel * self._panels.span_bytes

    def _unpack_panel(self, tile: Value, first_span: Value, is_last: Value) -> None:
        b = self._b
        panels = self._panels
        panel = self._panel
        length = panels.layout.span
        spans = (self.spans - first_span).min(self._spans_per_panel)
        next_tile = is_last.select(tile + panels.tiles, tile)
        next_span = is_last.select(0, first_span + spans)
        last_tile = self._product.stop_tile - 1
        unpacked = panel.unpacked
        with b.loop(0, panels.tiles) as side, b.loop(0, spans) as span:
            out = unpacked + span * panels.unpacked_bytes
            panels.unpack(b, self._weights, (tile + side).min(last_tile), first_span + span, out, side * TILE)
            Reader(self._weights, next_tile + side, next_span + span, length).prefetch_parameters()
        panel.spans = spans
        panel.x_offset = first_span * panels.span_bytes
        panel.is_first = first_span.eq(0).select(1, 0)
        panel.next_codes = Reader(self._weights, next_tile, next_span, length).codes

    def _multiply_strips(self, tile: Value, first_row: Value, rows: Value, is_last: Value) -> None:
        """After the last panel, whole strips of whole tiles write their own output. Ragged ones go through `store`."""
        b = self._b
        panels = self._panels
        product = self._product
        stop_tile = (tile + panels.tiles).min(product.stop_tile)
        has_all_columns = stop_tile.eq(tile + panels.tiles) & (stop_tile * TILE <= self._matrix.outputs)
        corner = product.output + (first_row * product.output_stride + tile * TILE)
        with b.loop(0, rows, self._tallest) as row:
            taken = (rows - row).min(self._tallest)
            sums = self._accumulators + row * panels.width
            writes_output = is_last & has_all_columns & taken.eq(self._tallest)
            output = writes_output.select(corner + row * product.output_stride, 0)
            for shorter, height in zip((0, *panels.heights), panels.heights, strict=False):
                with b.when((taken > shorter) & (taken <= height)):
                    self._strip_functions[height](self._panel.address, self._row_addresses + row, sums, output)
            with b.when(is_last & ~writes_output), b.loop(tile, stop_tile) as each:
                store(b, product, each, first_row + row, taken, sums + (each - tile) * TILE, panels.width)


def _strip_function(outer: Builder, panels: Panels, height: int) -> Value:
    """Emits f(panel, row addresses, sums, output): sums += panel * activations. They also go to any `output`."""
    b, address = outer.function()
    panel = _Panel.parameter(b)
    row_addresses = b.parameter(BYTES.pointer)
    kept = b.parameter(FLOATS)
    output = b.parameter(FLOATS)
    lanes = b.target.lanes
    width = panels.width
    places = range(0, height * width, lanes)
    sums = b.stack(F32, height * width) if panels.in_registers else kept
    with b.when(panel.is_first.ne(0)):
        for place in places:
            sums[place] = b.constant(F32[lanes], 0)
    if panels.in_registers:
        with b.when(panel.is_first.eq(0)):
            for place in places:
                sums[place] = (kept + place).load(lanes)

    _multiply_spans(b, panels, panel, [row_addresses[row] + panel.x_offset for row in range(2 * height)], sums)

    if panels.in_registers:
        for place in places:
            kept[place] = (sums + place).load(lanes)
    if height == panels.heights[-1]:
        with b.when(output.ne(0)):
            _write_output(b, panel, kept, output, height, width)
    return address


def _multiply_spans(b: Builder, panels: Panels, panel: _Panel, rows: list[Value], sums: Value) -> None:
    """Multiplies the first half of `rows`, and prefetches the second half and a part of the next panel's codes."""
    height = len(rows) // 2
    unpacked = panel.unpacked
    prefetch_bytes = panel.prefetch_bytes
    tile_bytes = panel.tile_bytes
    next_codes = b.variable(panel.next_codes)
    if panels.start_strip:
        panels.start_strip(b, unpacked, panel.spans, rows[:height])
    with b.loop(0, panel.spans) as span:
        activations = [row + span * panels.span_bytes for row in rows]
        for following in activations[height:] if b.target.tuning.prefetches_activations else ():
            for line in range(0, panels.span_bytes, CACHE_LINE):
                (following + line).prefetch()
        with b.loop(0, prefetch_bytes, CACHE_LINE) as offset:
            for side in range(panels.tiles):
                (next_codes.value + (tile_bytes * side + offset)).prefetch(level=2)
        next_codes.value += prefetch_bytes
        panels.accumulate(b, unpacked + span * panels.unpacked_bytes, activations[:height], sums)
    panel.next_codes = next_codes.value


def _write_output(b: Builder, panel: _Panel, sums: Value, output: Value, height: int, width: int) -> None:
    scales = panel.output_scales
    bias = panel.bias
    stride = panel.output_stride
    with b.loop(0, height) as row, b.loop(0, width, TILE) as column:
        y = b.variable((sums + (row * width + column)).load(TILE))
        with b.when(scales.ne(0)):
            y.value *= (scales + column).load(TILE)
        with b.when(bias.ne(0)):
            y.value += (bias + column).load(TILE)
        output[row * stride + column] = y.value


def _even_part(total: Value, maximum: Operand) -> Value:
    """Returns the size of a part, when `total` is cut about equally into the fewest parts of up to `maximum`."""
    return total.ceil_div(total.ceil_div(maximum).max(1)).max(1)
