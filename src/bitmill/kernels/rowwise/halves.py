"""Steps that convert rows between float16 or bfloat16 and float32."""

from collections.abc import Callable

from bitmill.kernels.vectors import each_vector
from bitmill.runtime.calls import Call, RowsOf, each_row
from bitmill.runtime.places import Place
from bitmill.runtime.step import Step
from bitmill.simd import jit, numerics
from bitmill.simd.builder import Builder
from bitmill.simd.records import Field, Record
from bitmill.simd.types import F32, U16
from bitmill.simd.values import Value


class _Row(Record):
    length = Field()


class _Call(Call):
    halves = RowsOf(U16)
    floats = RowsOf(F32)


def step(halves: Place, floats: Place, *, widen: bool) -> Step:
    return Step(jit.native(convert, widen), _Row.fill(length=floats.width), _Call.bind(halves=halves, floats=floats))


def from_bfloat16_step(halves: Place, floats: Place) -> Step:
    return Step(jit.native(from_bfloat16), _Row.fill(length=floats.width), _Call.bind(halves=halves, floats=floats))


def convert(b: Builder, widen: bool) -> None:
    _each_vector(b, b.target.from_half if widen else b.target.to_half, widen)


def from_bfloat16(b: Builder) -> None:
    _each_vector(b, numerics.from_bfloat16, widen=True)


def _each_vector(b: Builder, function: Callable[[Value], Value], widen: bool) -> None:
    def convert_row(b: Builder, call: _Call, row: Value) -> None:
        source, result = (call.halves[row], call.floats[row]) if widen else (call.floats[row], call.halves[row])
        for i, lanes in each_vector(b, _Row(call.settings).length):
            result[i] = function((source + i).load(lanes))

    call = _Call.parameter(b)
    each_row(b, call, call.rows, _Row(call.settings).length // 4, convert_row)
