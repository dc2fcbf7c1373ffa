"""`dot`: int8 activations times unpacked codes.

    x = step * q  within a group, with q from -127 to 127
    y[n] = sum over groups of  scale * step * (sum of code[n, k] * q[k]  -  zero * sum of q[k])

The target's `DotTile` finds the integer sums. They start from the bits of a float near 1.5 * 2**23, where floats are
one apart, so they are floats without being converted. A zero point that all blocks share is part of that start.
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
from bitmill.simd.numerics import ROUNDER
from bitmill.simd.types import F32, I8, I32
from bitmill.simd.values import Value


def packed_x_bytes(group: int) -> int:
    return groups.HEADER_BYTES + group


def pack_x(b: Builder, layout: Layout) -> None:
    group = layout.group
    with groups.each_group(b, group, packed_x_bytes(group)) as (matrix, floats, out):
        x = floats.load(group)
        largest = numerics.largest_magnitude(x)
        q = numerics.nearest(x, times=127 / largest.max(numerics.SMALLEST_DIVISOR))
        step = ((largest * (1 / 127)).view(I32) & ~3).view(F32)  # So few bits that ROUNDER times it is exact.
        q_sum = q.sum().to(F32)
        total = q_sum * step
        zero = matrix.zero.max(0).min(255)  # More would carry the sums away from ROUNDER.
        groups.write_header(out, step=step, base=(zero - matrix.zero) * total - step * ROUNDER, total=total)
        out.view(F32)[groups.START] = b.target.fma(-zero, q_sum, ROUNDER)
        (out + groups.HEADER_BYTES).view(I8).store(q.to(I8))


def multiply(b: Builder, layout: Layout) -> None:
    def unpack(b: Builder, weights: Weights, tile: Value, span: Value, unpacked: Value) -> None:
        Unpacked(layout, unpacked).fill(b, Reader(weights, tile, span, layout.span), b.target.dot_tile(height))

    def from_panel(b: Builder, unpacked: Value, rows: list[Value], accumulators: Value) -> None:
        _accumulate(b, Unpacked(layout, unpacked), rows, accumulators)

    product = Product.parameter(b)
    tuning = b.target.tuning
    height = tuning.dot_tile.rows
    span_bytes = layout.span // layout.group * packed_x_bytes(layout.group)
    # Some rows always come first, because a band brings the weights from memory faster than a panel.
    direct = (product.rows < tuning.fewest_for_panels).select(product.rows, (product.rows - 1) % height + 1)
    Gemv(layout, height, layout.span, span_bytes, _accumulate).run(b, product, direct)
    Panels(layout, [height], span_bytes, Unpacked.nbytes(layout), unpack, from_panel).run(b, product, direct)


def _accumulate(b: Builder, reader: Reader | Unpacked, rows: list[Value], accumulators: Value) -> None:
    target = b.target
    lanes = b.target.lanes
    layout = reader.layout
    tile = target.tuning.dot_tile
    primitive = target.dot_tile(len(rows))
    largest = layout.coding.highest_level
    vectors = strip_vectors(b, len(rows), tile.rows, max(tile.vectors // target.dot4(largest).registers, 1))
    with b.loop(0, TILE, vectors * lanes) as strip:
        columns = [strip + vector * lanes for vector in range(vectors)]
        for first in range(0, layout.span, layout.group):
            packed_x = [row + first // layout.group * packed_x_bytes(layout.group) for row in rows]
            sums = primitive(target, largest, [group.view(I32)[groups.START] for group in packed_x], vectors)
            for k in range(0, layout.group, 4 * primitive.quads):
                for quad in range(primitive.quads):
                    reader.prefetch(first + k + 4 * quad, strip, vectors * lanes)
                codes = [reader.arranged(primitive, first + k, column, lanes) for column in columns]
                sums.add(codes, [group + (groups.HEADER_BYTES + k) for group in packed_x])
            # All are widened before any is scaled, which keeps the multipliers busy.
            wide = [[target.pin(total).view(F32) for total in row] for row in sums.totals()]
            groups.accumulate(reader, first, columns, lanes, partial(_entry, wide), packed_x, accumulators)


def _entry(sums: list[list[Value]], row: int, vector: int) -> Value:
    return sums[row][vector]
