"""Loops over a row of floats whose length is known only at run time."""

from collections.abc import Iterator

from bitmill.simd.builder import Builder
from bitmill.simd.values import Value

# Not the target's width, so that sums across lanes are in the same order on every CPU.
LANES = 16


def each_vector(b: Builder, count: Value) -> Iterator[tuple[Value, int]]:
    """Yields (index, lanes) in a loop over whole vectors, and again in a loop over what is left."""
    whole = count // LANES * LANES
    with b.loop(0, whole, LANES) as index:
        yield index, LANES
    with b.loop(whole, count) as index:
        yield index, 1
