"""Finds each block's scale and zero point with the least squared error.

Each lane starts from its own candidate scale, and then alternates two moves that both lower the error:
round the weights to codes, and fit the scale and zero point to those codes by least squares.
Every CPU that has fused multiply-add gives the same answer.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from bitmill.kernels.vectors import LANES, each_vector
from bitmill.quant.coding import Coding
from bitmill.runtime.calls import Call, RowsOf, each_row
from bitmill.simd import numerics
from bitmill.simd.builder import Builder
from bitmill.simd.numerics import ROUNDER
from bitmill.simd.records import Field, Record
from bitmill.simd.types import F32, FLOATS, I64
from bitmill.simd.values import Value

CANDIDATES = 16
_BLOCKS_AT_ONCE = 16  # Each move is made for all in turn, so that their divisions overlap.
_UNROLL = 8
_LARGEST = 2.0**127


class SearchSettings(Record):
    inputs = Field()
    block = Field()
    shrinks = Field(FLOATS)  # Each candidate, as a share of the scale that just covers the block.
    importance = Field(FLOATS)  # Of each input's squared error, if the search is weighted. Its mean in a block is 1.


class SearchCall(Call):
    weights = RowsOf(F32)
    scales = RowsOf(F32)
    zeros = RowsOf(F32)


class _Block(Record):
    """A block's scales are searched in units of its largest weight."""

    x = Field(FLOATS)
    importance = Field(FLOATS)
    count = Field()
    unit = Field(F32)
    per_unit = Field(F32)
    poison = Field(F32)  # NaN if a weight is not finite, else 0.


class _Candidates:
    """A vector of each. With d = code - zero and r = weight / scale - d, the last five are sums over the block."""

    NAMES = ("scale", "zero", "per_step", "error", "d", "r", "dd", "rd", "rr")

    def __init__(self, floats: Value, block: Value) -> None:
        self._floats = floats + block * (len(self.NAMES) * CANDIDATES)

    def get(self, *names: str) -> list[Value]:
        return [(self._floats + self.NAMES.index(name) * CANDIDATES).load(CANDIDATES) for name in names]

    def set(self, **vectors: Value) -> None:
        for name, vector in vectors.items():
            self._floats[self.NAMES.index(name) * CANDIDATES] = vector


def search(b: Builder, coding: Coding, symmetric: bool, is_weighted: bool) -> None:
    """A block that is not finite gets a scale of NaN."""

    def search_row(b: Builder, call: SearchCall, row: Value) -> None:
        job = SearchSettings(call.settings)
        blocks = job.inputs.ceil_div(job.block)
        records = b.stack(I64, _BLOCKS_AT_ONCE * len(_Block.fields))
        vectors = b.stack(F32, _BLOCKS_AT_ONCE * len(_Candidates.NAMES) * CANDIDATES)
        with b.loop(0, blocks, _BLOCKS_AT_ONCE) as first:

            @contextmanager
            def each_block() -> Iterator[tuple[Value, _Block, _Candidates]]:
                with b.loop(0, (blocks - first).min(_BLOCKS_AT_ONCE)) as index:
                    yield first + index, _Block(records, index), _Candidates(vectors, index)

            with each_block() as (index, block, candidates):
                block.x = call.weights[row] + index * job.block
                block.importance = job.importance + index * job.block
                block.count = (job.inputs - index * job.block).min(job.block)
                _start(b, block, candidates, job.shrinks, coding, symmetric)
            with b.loop(0, 2 if coding.width > 2 else 3):
                with each_block() as (_, block, candidates):
                    _round(b, block, candidates, coding, symmetric, is_weighted)
                with each_block() as (_, block, candidates):
                    _fit(block, candidates, coding, symmetric)
            with each_block() as (index, block, candidates):
                error, scale, zero = candidates.get("error", "scale", "zero")
                lane = numerics.lane_of_least(error)
                call.scales[row][index] = scale.lane(lane) * block.unit + block.poison
                call.zeros[row][index] = zero.lane(lane)

    call = SearchCall.parameter(b)
    each_row(b, call, call.rows, SearchSettings(call.settings).inputs * CANDIDATES, search_row)


def _start(b: Builder, block: _Block, candidates: _Candidates, shrinks: Value, coding: Coding, symmetric: bool) -> None:
    extremes = {lanes: [b.variable(b.constant(F32[lanes], 0)) for _ in range(3)] for lanes in (LANES, 1)}
    x = block.x
    for k, lanes in each_vector(b, block.count):
        part = (x + k).load(lanes)
        minimum, maximum, not_finite = extremes[lanes]
        minimum.value = minimum.value.min(part)
        maximum.value = maximum.value.max(part)
        not_finite.value += part - part
    lowest, highest, block.poison = (
        combine(vector.value.fold(combine), rest.value)
        for combine, vector, rest in zip((Value.min, Value.max, Value.__add__), *extremes.values(), strict=True)
    )
    block.unit = unit = highest.max(-lowest)
    block.per_unit = per_unit = 1 / unit.max(numerics.SMALLEST_DIVISOR)
    low = lowest * per_unit
    high = highest * per_unit
    if symmetric:
        # There is one more code below the zero point than above it, and the largest weight gets it.
        flips = (high > -low) & b.constant(F32, coding.zero).ne(coding.top / 2)
        scale = shrinks.load(CANDIDATES) * flips.select(b.constant(F32, -1), 1) / coding.zero
        zero = scale.like(coding.zero)
    else:
        scale = shrinks.load(CANDIDATES) * (high - low).max(1) / coding.top
        zero = _allowed(coding.top / 2 - (high + low) * 0.5 / scale, coding)
    candidates.set(scale=scale, zero=zero, per_step=_per_step(block, scale))


def _round(
    b: Builder, block: _Block, candidates: _Candidates, coding: Coding, symmetric: bool, is_weighted: bool
) -> None:
    fma = b.target.fma
    zero, per_step = candidates.get("zero", "per_step")
    sums = {name: b.variable(zero.like(0)) for name in ("dd", "rd", "rr", *(() if symmetric else ("d", "r")))}
    # Whole numbers are rounded and clamped beside ROUNDER. At 1 bit, the zero point is not whole.
    floor = -zero if coding.width == 1 else ROUNDER - zero
    ceiling = floor + coding.top
    x = block.x
    importance = block.importance
    for k, count in each_vector(b, block.count, _UNROLL):
        for at in (k + i for i in range(count)):
            weight = x[at].splat(CANDIDATES)
            if coding.width == 1:
                d = (fma(weight, per_step, zero) > 0.5).select(ceiling, floor)
            else:
                d = fma(weight, per_step, ROUNDER).max(floor).min(ceiling) - ROUNDER
            r = fma(weight, per_step, -d)
            weighted_d, weighted_r = (d * importance[at], r * importance[at]) if is_weighted else (d, r)
            for name, (left, right) in {"dd": (weighted_d, d), "rd": (weighted_r, d), "rr": (weighted_r, r)}.items():
                sums[name].value = fma(left, right, sums[name].value)
            if not symmetric:
                sums["d"].value += weighted_d
                sums["r"].value += weighted_r
    candidates.set(**{name: total.value for name, total in sums.items()})


def _fit(block: _Block, candidates: _Candidates, coding: Coding, symmetric: bool) -> None:
    scale, dd, rd, rr = candidates.get("scale", "dd", "rd", "rr")
    if not symmetric:
        zero, d, r = candidates.get("zero", "d", "r")
        n = block.count.to(F32)
        slope = (rd * n - r * d) / (dd * n - d * d).max(0.25)
        moved = _allowed(zero - (r - slope * d) / ((slope + 1).max(0.25) * n), coding)
        shift = zero - moved
        candidates.set(zero=moved)
        dd = dd + shift * (2 * d + shift * n)
        rd = rd + shift * (r - d - shift * n)
        rr = rr - shift * (2 * r - shift * n)
    slope = rd / dd.max(2.0**-10)
    fitted = scale * (slope + 1).max(2.0**-10)
    candidates.set(error=(rr - slope * rd) * scale * scale, scale=fitted, per_step=_per_step(block, fitted))


def _allowed(zero: Value, coding: Coding) -> Value:
    inside = zero.max(0).min(coding.top)
    return inside if coding.width == 1 else numerics.rounded(inside)


def _per_step(block: _Block, scale: Value) -> Value:
    return (block.per_unit / scale).max(-_LARGEST).min(_LARGEST)
