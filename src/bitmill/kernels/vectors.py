"""Loops over a row of floats whose length is known only at run time."""

from collections.abc import Callable, Iterator

from bitmill.simd.builder import Builder
from bitmill.simd.types import F32, U8, Type
from bitmill.simd.values import Value

# Not the target's width, so that sums across lanes are in the same order on every CPU.
LANES = 16


def each_vector(b: Builder, count: Value, lanes: int = LANES) -> Iterator[tuple[Value, int]]:
    """Yields (index, lanes) in a loop over whole vectors, and again in a loop over what is left."""
    whole = count // lanes * lanes
    with b.loop(0, whole, lanes) as index:
        yield index, lanes
    with b.loop(whole, count) as index:
        yield index, 1


def each_column(b: Builder, columns: tuple[Value, Value]) -> Iterator[tuple[Value, int]]:
    """Loops as `each_vector` does, over a range."""
    first, stop = columns
    for index, lanes in each_vector(b, stop - first):
        yield first + index, lanes


def row_sum(b: Builder, count: Value, add: Callable[[Value, Value, int], Value]) -> Value:
    """`add(total, index, lanes)` returns the total with one more vector of terms."""
    totals = {lanes: b.variable(b.constant(F32[lanes], 0)) for lanes in (LANES, 1)}
    for i, lanes in each_vector(b, count):
        totals[lanes].value = add(totals[lanes].value, i, lanes)
    return totals[LANES].value.sum() + totals[1].value


def dot_product(b: Builder, x: Value, y: Value, count: Value) -> Value:
    return row_sum(b, count, lambda total, i, lanes: b.target.fma((x + i).load(lanes), (y + i).load(lanes), total))


def bit_stream(codes: Value, width: int) -> Value:
    """Sixteen or more codes, a byte each, with the gaps closed as in `quant.bitstream`."""
    if width == 8:
        return codes
    for run in (1, 2, 4):
        halves = codes.view(Type("unsigned", 16 * run))
        codes = halves & (1 << 8 * run) - 1 | halves >> 8 * run << run * width
    octets = range(0, codes.type.nbytes, 8)
    return codes.view(U8).shuffle(octet + byte for octet in octets for byte in range(width))
