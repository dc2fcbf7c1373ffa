"""RoPE from a host's tables of cosines and sines. The caller sees to it that every position is in them."""

from collections.abc import Sequence

import numpy as np

from bitmill.kernels.attention import rope
from bitmill.kernels.attention.spots import Inputs, SpotsCall
from bitmill.kernels.vectors import each_vector
from bitmill.quant.floats import Floats
from bitmill.runtime.calls import RowsOf, each_row
from bitmill.runtime.places import Place
from bitmill.runtime.rowwise import alone, row_function
from bitmill.runtime.step import RowStep, Step
from bitmill.simd import jit
from bitmill.simd.builder import Builder
from bitmill.simd.records import Field, Record
from bitmill.simd.types import F32, FLOATS, I64
from bitmill.simd.values import Value


class _Call(SpotsCall):
    y = RowsOf(F32)


class _Table(Record):
    rows = Field(FLOATS)
    width = Field()
    by_given = Field()
    axes = Field(I64.pointer)  # For M-RoPE: the axis of the position ids that each column follows.


def step(table: Floats, by_given: bool, axes: Sequence[int], spots: Place, y: Place) -> Step:
    """y is each row's row of `table`, which is [position][cosines, then sines]. `axes` is empty, or by pair."""
    by_column = np.array([*axes, *axes], np.int64) if axes else None
    settings = _Table.fill(rows=table, width=y.width, by_given=by_given, axes=by_column)
    return Step(jit.native(look_up), settings, _Call.bind(spots=spots, y=y))


def look_up(b: Builder) -> None:
    def copy_row(b: Builder, call: _Call, row: Value) -> None:
        table = _Table(call.settings)
        spot = call.spot(row)
        y = call.y[row]
        with b.when(table.axes.eq(0)):
            source = table.rows + table.by_given.ne(0).select(spot.given_position, spot.position) * table.width
            for i, lanes in each_vector(b, table.width):
                y[i] = (source + i).load(lanes)
        with b.when(table.axes.ne(0)), b.loop(0, table.width) as i:
            inputs = Inputs(spot.inputs)
            y[i] = table.rows[inputs.position_ids[table.axes[i] * inputs.axis_stride + spot.row] * table.width + i]

    call = _Call.parameter(b)
    each_row(b, call, call.rows, _Table(call.settings).width // 2, copy_row)


class _Rotate(_Call):
    x = RowsOf(F32)


class _Heads(Record):
    head_size = Field()


def fed_steps(head_size: int, interleaved: bool, spots: Place, y: Place, x: Place) -> list[Step]:
    """Rotates x by the tables that are fed at run time."""
    function = jit.native(rotate_by_fed_tables, interleaved)
    operands = _Rotate.bind(spots=spots, y=y, x=x)
    return [alone(RowStep(function, _Heads.fill(head_size=head_size), operands, [y], x.width // 2, [x, y], head_size))]


def rotate_by_fed_tables(b: Builder, interleaved: bool) -> None:
    with row_function(b, _Rotate) as (call, row, columns):
        spot = call.spot(row)
        inputs = Inputs(spot.inputs)
        angles = (inputs.cosines + spot.position * inputs.pairs, inputs.sines + spot.position * inputs.pairs)
        size = _Heads(call.settings).head_size
        with b.loop(*columns, size) as head:
            rope.rotate_head(b, call.x[row] + head, call.y[row] + head, size, angles, inputs.pairs, interleaved)
