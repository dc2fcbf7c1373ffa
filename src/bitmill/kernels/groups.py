"""Activations in groups, and how a group's integer sum returns to floats.

For `dot` and `lut`, a prepared group is three floats and then its bytes. With s the integer sum
that the kernel finds for a column:

    sum of (code - shared zero) * x  =  s * step + base
    sum of x                         =  total
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from bitmill.kernels.layout import TILE
from bitmill.kernels.reader import Reader
from bitmill.kernels.records import Matrix
from bitmill.simd.builder import Builder
from bitmill.simd.types import F32, FLOATS, I64
from bitmill.simd.values import Value

HEADER_BYTES = 16
_STEP, _BASE, _TOTAL = range(3)


@contextmanager
def each_group(b: Builder, size: int, prepared_bytes: int) -> Iterator[tuple[Matrix, Value, Value]]:
    """The frame of a `Matrix.prepare`: yields the addresses of a group's floats and of its prepared form."""
    matrix, row, prepared = Matrix.parameter(b), b.parameter(FLOATS), b.parameter()
    inputs, order, gathered = matrix.inputs, matrix.order, b.stack(F32, size)
    with b.loop(0, matrix.padded_inputs // size) as group:
        first = group * size
        irregular = order.ne(0) | (first + size > inputs)
        with b.when(irregular), b.loop(0, size) as k:
            source = b.variable(first + k)
            with b.when(order.ne(0)):
                source.value = order[first + k].to(I64)
            gathered[k] = 0
            with b.when((source.value >= 0) & (source.value < inputs)):
                gathered[k] = row[source.value]
        yield matrix, irregular.select(gathered, row + first), prepared + group * prepared_bytes


def write_header(group: Value, *, step: Value, base: Value, total: Value) -> None:
    header = group.view(F32)
    header[_STEP], header[_BASE], header[_TOTAL] = step, base, total


def add_to_totals(
    reader: Reader,
    k: int,
    columns: list[Value],
    lanes: int,
    sums: Iterable[list[Value]],
    groups: list[Value],
    totals: Value,
) -> None:
    """totals += scale * (s * step + base - zero * total) + offset * total, for each row's vectors s.

    `sums` is lazy, so that only one row's take registers at a time.
    """
    fma, layout = totals.builder.target.fma, reader.layout
    scales = [reader.scale(k, column, lanes) for column in columns]
    zeros = [reader.zero(k, column, lanes) for column in columns if layout.zeros]
    offsets = [reader.offset(k, column, lanes) for column in columns if layout.offsets]
    for row, (group, row_sums) in enumerate(zip(groups, sums, strict=True)):
        step, base, total = (group.view(F32)[field].splat(lanes) for field in (_STEP, _BASE, _TOTAL))
        for vector, column in enumerate(columns):
            running = totals + column + row * TILE
            unscaled = fma(row_sums[vector].to(F32), step, base)
            if zeros:
                unscaled = fma(-zeros[vector], total, unscaled)
            updated = fma(unscaled, scales[vector], running.load(lanes))
            running.store(fma(offsets[vector], total, updated) if offsets else updated)
