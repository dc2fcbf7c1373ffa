"""GPTQ's error feedback, for a Hessian that is a diagonal D plus U U' with few columns.

The errors so far then matter only through their sum along those directions, so a weight takes 2 * RANK products, and
not one for each input.

    target[k] = weight[k] + gains[k] . drift
    rounded[k] = the level nearest to target[k]
    drift += (weight[k] - rounded[k]) * U[k]

    gains[k] = M U[k] / (D[k] + U[k] . M U[k]),  where M is the inverse of  I + sum over j > k of  U[j] U[j]' / D[j]
"""

import math

from bitmill.kernels.vectors import LANES
from bitmill.quant.coding import Coding
from bitmill.runtime.calls import Call, RowsOf, each_row
from bitmill.simd import numerics
from bitmill.simd.builder import Builder
from bitmill.simd.records import Field, Record
from bitmill.simd.types import F32, FLOATS
from bitmill.simd.values import Value

RANK = 32
BLOCK = 32
_CHAINS = 4  # Of one sum, so that its products overlap.


class LowRank(Record):
    inputs = Field()
    diagonal = Field(FLOATS)
    directions = Field(FLOATS)  # U, as [input][RANK].
    gains = Field(FLOATS)  # Likewise.


def find_gains(b: Builder) -> None:
    """M is kept as S S', which rounding cannot make indefinite. This is Potter's form of the Kalman filter."""
    job = LowRank(Call.parameter(b).settings)
    root = b.stack(F32, RANK * RANK)
    for one in range(RANK):
        root[one * RANK] = b.constant(F32[RANK], [float(column == one) for column in range(RANK)])
    with b.loop(0, job.inputs) as done:
        k = job.inputs - 1 - done
        projected = b.variable(b.constant(F32[RANK], 0))
        with b.loop(0, RANK) as row:
            projected.value += (root + row * RANK).load(RANK) * job.directions[k * RANK + row]
        variance = job.diagonal[k] + (projected.value * projected.value).sum()
        step = projected.value / (1 + (job.diagonal[k] / variance).sqrt())
        with b.loop(0, RANK) as row:
            own = (root + row * RANK).load(RANK)
            job.gains[k * RANK + row] = gain = (own * projected.value).sum() / variance
            root[row * RANK] = own - step * gain


class FeedCall(Call):
    weights = RowsOf(F32)  # They are rounded in place.
    scales = RowsOf(F32)
    zeros = RowsOf(F32)


def feed_errors(b: Builder, coding: Coding) -> None:
    """A lane is a row."""

    def feed_rows(b: Builder, call: FeedCall, group: Value) -> None:
        job = LowRank(call.settings)
        fma = b.target.fma
        first = group * LANES
        count = (call.rows - first).min(LANES)
        columns = b.stack(F32, BLOCK * LANES)
        scales, zeros = (b.stack(F32, LANES) for _ in range(2))
        drift = [b.variable(b.constant(F32[LANES], 0)) for _ in range(RANK)]
        with b.loop(0, job.inputs, BLOCK) as start:
            length = (job.inputs - start).min(BLOCK)
            with b.loop(0, LANES) as lane:
                row = first + lane.min(count - 1)
                scales[lane] = call.scales[row][start // BLOCK]
                zeros[lane] = call.zeros[row][start // BLOCK]
                weights = call.weights[row] + start
                with b.loop(0, length) as k:
                    columns[k * LANES + lane] = weights[k]
            scale = scales.load(LANES)
            zero = zeros.load(LANES)
            per_scale = 1 / scale.eq(0).select(scale.like(math.inf), scale)
            gains, directions = job.gains + start * RANK, job.directions + start * RANK
            with b.loop(0, length) as k:
                weight = (columns + k * LANES).load(LANES)
                sums = [weight, *[weight.like(0)] * (_CHAINS - 1)]
                for j, own in enumerate(drift):
                    sums[j % _CHAINS] = fma(own.value, gains[k * RANK + j], sums[j % _CHAINS])
                target = (sums[0] + sums[1]) + (sums[2] + sums[3])
                rounded = (numerics.rounded(fma(target, per_scale, zero).max(0).min(coding.top)) - zero) * scale
                columns[k * LANES] = rounded
                for j, own in enumerate(drift):
                    own.value = fma(weight - rounded, directions[k * RANK + j], own.value)
            with b.loop(0, count) as lane:
                weights = call.weights[first + lane] + start
                with b.loop(0, length) as k:
                    weights[k] = columns[k * LANES + lane]

    call = FeedCall.parameter(b)
    each_row(b, call, call.rows.ceil_div(LANES), LowRank(call.settings).inputs * RANK * LANES, feed_rows)
