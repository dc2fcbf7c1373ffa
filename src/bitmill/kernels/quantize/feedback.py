"""Rounds one block of a row with error feedback, and chooses the block's scale.

    target[k] = given[k] - sum over j < k of  rounded[j] * feedback[k, j]
    loss      = sum over k of  variance[k] * (target[k] - rounded[k]) ** 2

A scale is a multiple of the row's unit, from 0 to 15. Each lane tries one, and the least loss wins.
Levels lie half-way between whole numbers, so there is none at zero.
"""

from bitmill.runtime.calls import Call, RowsOf, each_row
from bitmill.simd import numerics
from bitmill.simd.builder import Builder
from bitmill.simd.records import Field, Record
from bitmill.simd.types import F32, FLOATS, I64
from bitmill.simd.values import Value, concatenate

MULTIPLES = 16
ROWS = 4  # Taken together, since one row's sums would wait for each other.
LONGEST_BLOCK = 128


class Block(Record):
    length = Field()
    highest = Field(F32)  # Level.
    feedback = Field(FLOATS)
    variances = Field(FLOATS)


class RoundCall(Call):
    """Each of its rows holds `ROWS` rows of the matrix."""

    given = RowsOf(F32)
    units = RowsOf(F32)
    levels = RowsOf(F32)  # These two are found.
    multiples = RowsOf(F32)


def round_blocks(b: Builder) -> None:
    call = RoundCall.parameter(b)
    each_row(b, call, call.rows, Block(call.settings).length * ROWS * MULTIPLES, _round_rows)


def _round_rows(b: Builder, call: RoundCall, index: Value) -> None:
    block = Block(call.settings)
    lanes = ROWS * MULTIPLES
    fma = b.target.fma
    length = block.length
    highest = block.highest
    given = call.given[index]
    levels = call.levels[index]
    units = call.units[index]
    multiples = call.multiples[index]

    def in_each_lane(address: Value, stride: Value | int) -> Value:
        return concatenate([address[stride * row].splat(MULTIPLES) for row in range(ROWS)])

    tried = b.constant(F32[MULTIPLES], range(MULTIPLES))
    scales = in_each_lane(units, 1) * tried.repeat(ROWS)
    per_scale = 1 / scales.max(2.0**-100)
    history = b.stack(F32, LONGEST_BLOCK * lanes)
    loss = b.variable(scales.like(0))
    with b.loop(0, length) as k:
        fed = b.variable(scales.like(0))
        feedback = block.feedback + k * length
        with b.loop(0, k) as j:
            fed.value = fma((history + j * lanes).load(lanes), feedback[j], fed.value)
        target = fma(-fed.value, scales, in_each_lane(given + k, length))
        level = numerics.rounded((target * per_scale).max(-highest).min(highest) + 0.5) - 0.5
        history[k * lanes] = level
        error = fma(-level, scales, target)
        loss.value = fma(error * block.variances[k], error, loss.value)

    for row, losses in enumerate(loss.value.split(ROWS)):
        best = numerics.lane_of_least(losses)
        multiples[row] = best.to(F32)
        lane = best.to(I64) + row * MULTIPLES
        with b.loop(0, length) as k:
            levels[length * row + k] = history[k * lanes + lane]
