"""Activations in groups, and how a group's integer sum returns to floats.

For `dot` and `lut`, a packed group is a header and then its bytes. With s the whole sum
that the kernel finds for a column:

    sum of (code - shared zero) * x  =  s * step + base
    sum of x                         =  total
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from bitmill.kernels.matmul.layout import TILE
from bitmill.kernels.matmul.reader import Reader
from bitmill.kernels.matmul.records import Matrix
from bitmill.kernels.matmul.unpacked import Unpacked
from bitmill.simd.builder import Builder
from bitmill.simd.types import F32, FLOATS, I64
from bitmill.simd.values import Value

HEADER_BYTES = 16
_STEP, _BASE, _TOTAL, START = range(4)


@contextmanager
def each_group(b: Builder, size: int, packed_x_bytes: int) -> Iterator[tuple[Matrix, Value, Value]]:
    """The frame of a `Matrix.pack_x`: yields the addresses of a group's floats and of its packed form."""
    matrix = Matrix.parameter(b)
    row = b.parameter(FLOATS)
    packed_x = b.parameter()
    inputs = matrix.inputs
    order = matrix.order
    gathered = b.stack(F32, size)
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
        yield matrix, irregular.select(gathered, row + first), packed_x + group * packed_x_bytes


def write_header(group: Value, *, step: Value, base: Value, total: Value) -> None:
    header = group.view(F32)
    header[_STEP] = step
    header[_BASE] = base
    header[_TOTAL] = total


def accumulate(
    reader: Reader | Unpacked,
    k: int,
    columns: list[Value],
    lanes: int,
    sums: Callable[[int, int], Value],
    groups: list[Value],
    accumulators: Value,
) -> None:
    """accumulators += scale * (s * step + base - zero * total) + offset * total, with s = sums(row, vector).

    Each s is asked for only when it is needed, and few vectors are taken at once, so that all stays in registers.
    """
    fma = accumulators.builder.target.fma
    layout = reader.layout
    at_once = 2 if layout.zeros or layout.offsets else len(columns)
    for first in range(0, len(columns), at_once):
        vectors = range(first, min(first + at_once, len(columns)))
        scales = {v: reader.scale(k, columns[v], lanes) for v in vectors}
        zeros = {v: reader.zero(k, columns[v], lanes) for v in vectors if layout.zeros}
        offsets = {v: reader.offset(k, columns[v], lanes) for v in vectors if layout.offsets}
        for row, group in enumerate(groups):
            step, base, total = (group.view(F32)[field].splat(lanes) for field in (_STEP, _BASE, _TOTAL))
            for v in vectors:
                running = accumulators + columns[v] + row * TILE
                unscaled = fma(sums(row, v), step, base)
                if zeros:
                    unscaled = fma(-zeros[v], total, unscaled)
                updated = fma(unscaled, scales[v], running.load(lanes))
                running.store(fma(offsets[v], total, updated) if offsets else updated)
