"""`dot`: int8 activations times unpacked codes.

    x = step * q  within a group, with q from -127 to 127
    y[n] = sum over groups of  scale * step * (sum of code[n, k] * q[k]  -  zero * sum of q[k])

Four bytes of q are broadcast against four codes in each lane: see `layout.quad_lines`.
"""

from functools import partial

from bitmill.kernels.matmul import groups
from bitmill.kernels.matmul.accumulators import strip_vectors
from bitmill.kernels.matmul.gemv import Gemv
from bitmill.kernels.matmul.layout import TILE, Layout
from bitmill.kernels.matmul.panels import Panels
from bitmill.kernels.matmul.reader import Reader, Weights
from bitmill.kernels.matmul.records import Product
from bitmill.kernels.matmul.unpacked import Unpacked
from bitmill.simd import numerics
from bitmill.simd.builder import Builder
from bitmill.simd.types import F32, I8, I32
from bitmill.simd.values import Value

_FEWEST_FOR_PANELS = 24  # Rows. With fewer, a panel of plain 4-bit codes costs more than it saves.


def packed_x_bytes(group: int) -> int:
    return groups.HEADER_BYTES + group


def pack_x(b: Builder, layout: Layout) -> None:
    group = layout.group
    with groups.each_group(b, group, packed_x_bytes(group)) as (matrix, floats, out):
        x = floats.load(group)
        largest = numerics.largest_magnitude(x)
        q = numerics.nearest(x, times=127 / largest.max(numerics.SMALLEST_DIVISOR))
        step = largest * (1 / 127)
        total = q.sum().to(F32) * step
        groups.write_header(out, step=step, base=-matrix.zero * total, total=total)
        (out + groups.HEADER_BYTES).view(I8).store(q.to(I8))


def multiply(b: Builder, layout: Layout) -> None:
    def unpack(b: Builder, weights: Weights, tile: Value, span: Value, unpacked: Value) -> None:
        Unpacked(layout, unpacked).fill(b, Reader(weights, tile, span, layout.span))

    def from_panel(b: Builder, unpacked: Value, rows: list[Value], accumulators: Value) -> None:
        _accumulate(b, Unpacked(layout, unpacked), rows, accumulators)

    product = Product.parameter(b)
    height = b.target.dot_tile.rows
    span_bytes = layout.span // layout.group * packed_x_bytes(layout.group)
    # Some rows always come first, because a band brings the weights from memory faster than a panel.
    direct = (product.rows < _FEWEST_FOR_PANELS).select(product.rows, (product.rows - 1) % height + 1)
    Gemv(layout, height, layout.span, span_bytes, _accumulate).run(b, product, direct)
    Panels(layout, [height], span_bytes, Unpacked.nbytes(layout), unpack, from_panel).run(b, product, direct)


def _accumulate(b: Builder, reader: Reader | Unpacked, rows: list[Value], accumulators: Value) -> None:
    target = b.target
    lanes = b.target.lanes
    layout = reader.layout
    tile = target.dot_tile
    largest = layout.coding.highest_level
    vectors = strip_vectors(b, len(rows), tile.rows, max(tile.vectors // target.dot4(largest).registers, 1))
    with b.loop(0, TILE, vectors * lanes) as strip:
        columns = [strip + vector * lanes for vector in range(vectors)]
        for first in range(0, layout.span, layout.group):
            packed_x = [row + first // layout.group * packed_x_bytes(layout.group) for row in rows]
            sums = [[target.dot4(largest) for _ in columns] for _ in rows]
            for k in range(0, layout.group, 4):
                reader.prefetch(first + k, strip, vectors * lanes)
                codes = [reader.quad(first + k, column, lanes) for column in columns]
                for row, group in enumerate(packed_x):
                    q = (group + (groups.HEADER_BYTES + k)).view(I32).load().splat(lanes)
                    for vector in range(vectors):
                        sums[row][vector].add(codes[vector], q)
            # All are widened before any is scaled, which keeps the multipliers busy.
            wide = [[target.pin(total.total()) for total in row] for row in sums]
            groups.accumulate(reader, first, columns, lanes, partial(_entry, wide), packed_x, accumulators)


def _entry(sums: list[list[Value]], row: int, vector: int) -> Value:
    return sums[row][vector]
