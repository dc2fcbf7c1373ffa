"""RoPE's cosines and sines for each row, from a caller's tables."""

from bitmill.kernels.attention.dense import SpotsCall
from bitmill.kernels.vectors import each_vector
from bitmill.quant.floats import Floats
from bitmill.runtime.calls import RowsOf, each_row
from bitmill.runtime.places import Place
from bitmill.runtime.step import Step
from bitmill.simd import jit
from bitmill.simd.builder import Builder
from bitmill.simd.records import Field, Record
from bitmill.simd.types import F32, FLOATS
from bitmill.simd.values import Value


class _Call(SpotsCall):
    y = RowsOf(F32)


class _Table(Record):
    rows = Field(FLOATS)
    width = Field()
    by_given = Field()


def step(table: Floats, by_given: bool, spots: Place, y: Place) -> Step:
    """`table` is [position][cosines, then sines]. The caller sees to it that every position is in it."""
    settings = _Table.fill(rows=table, width=y.width, by_given=by_given)
    return Step(jit.native(look_up), settings, _Call.bind(spots=spots, y=y))


def look_up(b: Builder) -> None:
    def copy_row(b: Builder, call: _Call, row: Value) -> None:
        table = _Table(call.settings)
        spot = call.spot(row)
        source = table.rows + table.by_given.ne(0).select(spot.given_position, spot.position) * table.width
        y = call.y[row]
        for i, lanes in each_vector(b, table.width):
            y[i] = (source + i).load(lanes)

    call = _Call.parameter(b)
    each_row(b, call, call.rows, _Table(call.settings).width // 2, copy_row)
