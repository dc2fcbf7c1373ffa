"""`dot`: int8 activations times unpacked codes.

    x = step * q  within a group, with q from -127 to 127
    y[n] = sum over groups of  scale * step * (sum of code[n, k] * q[k]  -  zero * sum of q[k])

Four bytes of q are broadcast against four codes in each lane: see `layout.quad_lines`.
"""

from functools import partial

from bitmill.kernels import groups
from bitmill.kernels.layout import TILE, Layout
from bitmill.kernels.reader import Reader, Weights
from bitmill.kernels.records import Product
from bitmill.kernels.sweep import strip_vectors, sweep
from bitmill.simd import numerics
from bitmill.simd.builder import Builder
from bitmill.simd.types import F32, I8, I32
from bitmill.simd.values import Value


def prepared_bytes(group: int) -> int:
    return groups.HEADER_BYTES + group


def prepare(b: Builder, layout: Layout) -> None:
    group = layout.group
    with groups.each_group(b, group, prepared_bytes(group)) as (matrix, floats, out):
        x = floats.load(group)
        largest = numerics.largest_magnitude(x)
        q = numerics.nearest(x, times=127 / largest.max(numerics.SMALLEST_DIVISOR))
        step = largest * (1 / 127)
        total = q.sum().to(F32) * step
        groups.write_header(out, step=step, base=-matrix.zero * total, total=total)
        (out + groups.HEADER_BYTES).view(I8).store(q.to(I8))


def multiply(b: Builder, layout: Layout) -> None:
    target, lanes, group_bytes = b.target, b.target.lanes, prepared_bytes(layout.group)
    most_rows, largest = target.dot_tile.rows, layout.coding.highest_level
    narrowest_strip = max(target.dot_tile.vectors // target.dot4(largest).registers, 1)

    def accumulate(b: Builder, weights: Weights, tile: Value, span: Value, rows: list[Value], totals: Value) -> None:
        reader = Reader(weights, tile, span, layout.span)
        vectors = strip_vectors(b, len(rows), most_rows, narrowest_strip)
        with b.loop(0, TILE, vectors * lanes) as strip:
            columns = [strip + vector * lanes for vector in range(vectors)]
            for first in range(0, layout.span, layout.group):
                prepared = [row + first // layout.group * group_bytes for row in rows]
                sums = [[target.dot4(largest) for _ in columns] for _ in rows]
                for k in range(0, layout.group, 4):
                    reader.prefetch(first + k, strip, vectors * lanes)
                    codes = [reader.quad(first + k, column, lanes) for column in columns]
                    for row, group in enumerate(prepared):
                        q = (group + (groups.HEADER_BYTES + k)).view(I32).load().splat(lanes)
                        for vector in range(vectors):
                            sums[row][vector].add(codes[vector], q)
                # All are widened before any is scaled, which keeps the multipliers busy.
                wide = [[target.pin(total.total()) for total in row] for row in sums]
                groups.add_to_totals(reader, first, columns, lanes, partial(_entry, wide), prepared, totals)

    sweep(b, Product.parameter(b), layout, most_rows, layout.span // layout.group * group_bytes, accumulate)


def _entry(sums: list[list[Value]], row: int, vector: int) -> Value:
    return sums[row][vector]
