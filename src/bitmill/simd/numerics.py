"""Float functions built from operations that round alike on every CPU."""

import math
from collections.abc import Sequence

from bitmill.simd.types import F32, I32, U16, U32
from bitmill.simd.values import Operand, Value, fold_each

# Floats near 1.5 * 2**23 are one apart, so adding it rounds to an integer, held in the low bits.
ROUNDER = 1.5 * 2**23
_ROUNDER_BITS = 0x4B400000
_HALF_ROOT_TWO_BITS = 0x3F3504F3

# Anything may be divided by this, and 255 times over, without overflow.
SMALLEST_DIVISOR = 2.0**-119

# The polynomial with the least relative error against 2**r, for |r| up to a half.
_EXP2_SERIES = (0.99999926, 0.69312181, 0.24024745, 0.05591786, 0.00957010)
_ARTANH_SERIES = tuple(2 / power for power in range(1, 16, 2))  # Of 2 artanh(z) / z, in z * z.
# It meets (share - 1/2) / x at Chebyshev's nodes, as a polynomial in 2 * (x / reach)**2 - 1.
_NORMAL_REACH = 5
_NORMAL_SERIES = (
    *(0.1413638, -0.070295937, 0.051518942, -0.040450711, 0.031464872, -0.023216344, 0.01628707),
    *(-0.011299743, 0.006667809, -0.0025343223, 0.0014626316, -0.001674031, 0.00070595299),
)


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
    series = _polynomial(r, [1 / math.factorial(power) for power in range(8)])
    result = series * (nearest(n) + 127 << 23).view(F32)
    return (x < -87).select(0, (x > 88).select(math.inf, result))


def power_of_two(whole: Value) -> Value:
    """Returns 2**n, for whole floats from -126 to 127."""
    return ((whole + (ROUNDER + 127)).view(I32) << 23).view(F32)


def rough_exp2(x: Value) -> Value:
    """2**x to three parts in a million, for x from -126 to 127."""
    shifted = x + (ROUNDER + 127)
    r = x - (shifted - (ROUNDER + 127))
    return _polynomial(r, _EXP2_SERIES) * (shifted.view(I32) << 23).view(F32)


def sigmoid(x: Value) -> Value:
    return 1 / (exp(-x) + 1)


def softplus(x: Value) -> Value:
    """ln(1 + e**x), from ln(1 + u) = 2 artanh(u / (2 + u)). With u = e**-|x|, that argument is at most a third."""
    u = exp(-abs(x))
    z = u / (u + 2)
    return x.max(0) + z * _polynomial(z * z, _ARTANH_SERIES)


def log1p(x: Value) -> Value:
    """ln(1 + x) for x from -1 to 1, by the series of `softplus`. At -1 it is about -88."""
    bits = (x + 1).view(I32)
    exponent = bits - _HALF_ROOT_TWO_BITS >> 23
    u = exponent.eq(0).select(x, (bits - (exponent << 23)).view(F32) - 1)  # Adding 1 would round a small x away.
    z = u / (u + 2)
    return exponent.to(F32) * math.log(2) + z * _polynomial(z * z, _ARTANH_SERIES)


def normal_share(x: Value) -> Value:
    """The share of a standard normal distribution that lies below x, to two parts in a million."""
    fma = x.builder.target.fma
    share = fma(x, _polynomial(fma(x * x, 2 / _NORMAL_REACH**2, -1), _NORMAL_SERIES), 0.5)
    return (x < -_NORMAL_REACH).select(0, (x > _NORMAL_REACH).select(1, share))


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluates a polynomial, whose coefficients run from the constant term up."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = x.builder.target.fma(total, x, coefficient)
    return total
