"""Activations in groups, and how a group's integer sum returns to floats.

For `dot` and `lut`, a prepared group is three floats and then its bytes. With s the integer sum
that the kernel finds for a column:

    sum of (code - shared zero) * x  =  s * step + base
    sum of x                         =  total
"""

from collections.abc import Iterator
from contextlib import contextmanager

from bitmill.kernels.layout import TILE
from bitmill.kernels.reader import Reader
from bitmill.kernels.records import Matrix
from bitmill.simd.builder import Builder
from bitmill.simd.types import F32, FLOATS, I64
from bitmill.simd.values import Operand, Value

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
    reader: Reader, k: int, column: Operand, sums: list[Value], groups: list[Value], totals: Value
) -> None:
    """totals += scale * (s * step + base - zero * total) + offset * total, for each row's sums s."""
    fma, layout, lanes = totals.builder.target.fma, reader.layout, sums[0].type.lanes
    scale = reader.scale(k, column, lanes)
    zero = reader.zero(k, column, lanes) if layout.zeros else None
    offset = reader.offset(k, column, lanes) if layout.offsets else None
    for row, (integers, group) in enumerate(zip(sums, groups, strict=True)):
        header, running = group.view(F32), totals + column + row * TILE
        unscaled = fma(integers.to(F32), header[_STEP], header[_BASE])
        if zero is not None:
            unscaled = fma(-zero, header[_TOTAL], unscaled)
        updated = fma(unscaled, scale, running.load(lanes))
        running.store(updated if offset is None else fma(offset, header[_TOTAL], updated))
