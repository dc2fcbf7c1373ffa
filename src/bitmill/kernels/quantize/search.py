"""Finds each block's scale and zero point with the least squared error.

Each lane starts from its own guess, and then alternates two moves that both lower the error:
round the weights to codes, and fit the scale and zero point to those codes by least squares.
Every CPU that has fused multiply-add gives the same answer.
"""

from bitmill.kernels.vectors import LANES, each_vector
from bitmill.quant.coding import Coding
from bitmill.runtime.calls import Call, RowsOf, each_row
from bitmill.simd import numerics
from bitmill.simd.builder import Builder
from bitmill.simd.numerics import ROUNDER
from bitmill.simd.records import Field, Record
from bitmill.simd.types import F32, FLOATS
from bitmill.simd.values import Value

GUESSES = 16
_UNROLL = 8
_LARGEST = 2.0**127


class Search(Record):
    inputs = Field()
    block = Field()
    shrinks = Field(FLOATS)  # Each guess, as a share of the scale that just covers the block.


class SearchCall(Call):
    weights = RowsOf(F32)
    scales = RowsOf(F32)
    zeros = RowsOf(F32)


def search(b: Builder, coding: Coding, symmetric: bool) -> None:
    """A block that is not finite gets a scale of NaN."""

    def search_row(b: Builder, call: SearchCall, row: Value) -> None:
        job = Search(call.settings)
        blocks = job.inputs.ceil_div(job.block)
        with b.loop(0, blocks) as block:
            first = block * job.block
            x = call.weights[row] + first
            found = _search_block(b, x, (job.inputs - first).min(job.block), job.shrinks, coding, symmetric)
            call.scales[row][block], call.zeros[row][block] = found

    call = SearchCall.parameter(b)
    each_row(b, call, call.rows, Search(call.settings).inputs * GUESSES, search_row)


def _search_block(
    b: Builder, x: Value, count: Value, shrinks: Value, coding: Coding, symmetric: bool
) -> tuple[Value, Value]:
    extremes = {lanes: [b.variable(b.constant(F32[lanes], 0)) for _ in range(3)] for lanes in (LANES, 1)}
    for k, lanes in each_vector(b, count):
        part = (x + k).load(lanes)
        least, most, not_finite = extremes[lanes]
        least.value = least.value.min(part)
        most.value = most.value.max(part)
        not_finite.value += part - part
    lowest, highest, poison = (
        combine(vector.value.fold(combine), rest.value)
        for combine, vector, rest in zip((Value.min, Value.max, Value.__add__), *extremes.values(), strict=True)
    )
    # From here on, weights are in units of the largest.
    unit = highest.max(-lowest)
    per_unit = 1 / unit.max(numerics.SMALLEST_DIVISOR)
    low = lowest * per_unit
    high = highest * per_unit

    def allowed(zero: Value) -> Value:
        inside = zero.max(0).min(coding.top)
        return inside if coding.width == 1 else numerics.rounded(inside)

    if symmetric:
        # There is one more code below the zero point than above it, and the largest weight gets it.
        flips = (high > -low) & b.constant(F32, coding.zero).ne(coding.top / 2)
        scale = b.variable(shrinks.load(GUESSES) * flips.select(b.constant(F32, -1), 1) / coding.zero)
        zero = b.variable(scale.value.like(coding.zero))
    else:
        scale = b.variable(shrinks.load(GUESSES) * (high - low).max(1) / coding.top)
        zero = b.variable(allowed(coding.top / 2 - (high + low) * 0.5 / scale.value))

    fma = b.target.fma
    error = b.variable(scale.value)
    with b.loop(0, 2 if coding.width > 2 else 3):
        # With d = code - zero and r = weight / scale - d: the sums of d, r, d * d, r * d and r * r.
        sums = [b.variable(scale.value.like(0)) for _ in range(5)]
        per_step = (per_unit / scale.value).max(-_LARGEST).min(_LARGEST)
        # Whole numbers are rounded and clamped beside ROUNDER. At 1 bit, d is whole only with the zero point added.
        floor = -zero.value if coding.width == 1 else ROUNDER - zero.value
        ceiling = floor + coding.top
        for k, count_at_once in each_vector(b, count, _UNROLL):
            for weight in (x[k + i].splat(GUESSES) for i in range(count_at_once)):
                if coding.width == 1:
                    d = (fma(weight, per_step, zero.value) > 0.5).select(ceiling, floor)
                else:
                    d = fma(weight, per_step, ROUNDER).max(floor).min(ceiling) - ROUNDER
                r = fma(weight, per_step, -d)
                for total, term in zip(sums[:2], (d, r), strict=True):
                    total.value += term
                for total, (left, right) in zip(sums[2:], ((d, d), (r, d), (r, r)), strict=True):
                    total.value = fma(left, right, total.value)
        d, r, dd, rd, rr = (total.value for total in sums)
        if not symmetric:
            n = count.to(F32)
            slope = (rd * n - r * d) / (dd * n - d * d).max(0.25)
            moved = allowed(zero.value - (r - slope * d) / n / (slope + 1).max(0.25))
            shift = zero.value - moved
            zero.value = moved
            dd = dd + shift * (2 * d + shift * n)
            rd = rd + shift * (r - d - shift * n)
            rr = rr - shift * (2 * r - shift * n)
        slope = rd / dd.max(2.0**-10)
        error.value = (rr - slope * rd) * scale.value * scale.value
        scale.value *= (slope + 1).max(2.0**-10)

    lane = numerics.lane_of_least(error.value)
    return scale.value.lane(lane) * unit + poison, zero.value.lane(lane)
