"""Float functions built from operations that round alike on every CPU."""

import math
from collections.abc import Sequence

from bitmill.simd.types import F32, I32, U16, U32
from bitmill.simd.values import Operand, Value, fold_each

# Floats near 1.5 * 2**23 are one apart, so adding it rounds to an integer, held in the low bits.
ROUNDER = 1.5 * 2**23
_ROUNDER_BITS = 0x4B400000

# Anything may be divided by this, and 255 times over, without overflow.
SMALLEST_DIVISOR = 2.0**-119

# The polynomial with the least relative error against 2**r, for |r| up to a half.
_EXP2_SERIES = (0.99999926, 0.69312181, 0.24024745, 0.05591786, 0.00957010)


def rounded(x: Value) -> Value:
    """The nearest whole float, ties to even, for |x| below 2**22."""
    return x + ROUNDER - ROUNDER


def nearest(x: Value, times: Operand | None = None) -> Value:
    """The integer nearest to x * times, below 2**22 in size. Unlike a cast, it is defined for a NaN."""
    shifted = x + ROUNDER if times is None else x.builder.target.fma(x, times, ROUNDER)
    return shifted.view(I32) - _ROUNDER_BITS


def largest_magnitude(x: Value) -> Value:
    """max |x| over the lanes; NaN if any is NaN or infinite."""
    return largest_magnitudes([x])


def largest_magnitudes(vectors: Sequence[Value]) -> Value:
    """A lane for each."""
    # As integers, NaNs sort above infinity.
    largest = fold_each([abs(x).view(I32) for x in vectors], Value.max).view(F32)
    return largest + (largest - largest)


def lane_of_least(x: Value) -> Value:
    """The number of the last lane that holds the least value."""
    numbers = x.builder.constant(I32[x.type.lanes], range(x.type.lanes))
    return x.eq(x.fold(Value.min)).select(numbers, 0).fold(Value.max)


def from_bfloat16(bits: Value) -> Value:
    return (bits.to(U16).to(U32) << 16).view(F32)


def exp(x: Value) -> Value:
    """e**x = 2**n * e**r, with n whole and |r| at most ln(2) / 2, to about one unit in the last place."""
    fma = x.builder.target.fma
    inside = x.max(-87).min(88)
    n = rounded(inside * math.log2(math.e))
    coarse_ln2 = 355 / 512  # So few bits that n times it is exact.
    r = fma(n, coarse_ln2 - math.log(2), fma(n, -coarse_ln2, inside))
    series = r.like(1 / math.factorial(7))
    for power in range(6, -1, -1):
        series = fma(series, r, 1 / math.factorial(power))
    result = series * (nearest(n) + 127 << 23).view(F32)
    return (x < -87).select(0, (x > 88).select(math.inf, result))


def power_of_two(whole: Value) -> Value:
    """For whole floats from -126 to 127."""
    return ((whole + (ROUNDER + 127)).view(I32) << 23).view(F32)


def rough_exp2(x: Value) -> Value:
    """2**x to three parts in a million, for x from -126 to 127."""
    shifted = x + (ROUNDER + 127)
    r = x - (shifted - (ROUNDER + 127))
    series = r.like(_EXP2_SERIES[-1])
    for coefficient in reversed(_EXP2_SERIES[:-1]):
        series = x.builder.target.fma(series, r, coefficient)
    return series * (shifted.view(I32) << 23).view(F32)


def sigmoid(x: Value) -> Value:
    return 1 / (exp(-x) + 1)
