"""Steps that convert rows between float16 and float32."""

from bitmill import jit
from bitmill.kernels.vectors import each_vector
from bitmill.runtime.calls import Call, RowsOf, each_row
from bitmill.runtime.places import Place
from bitmill.runtime.plan import Step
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


def convert(b: Builder, widen: bool) -> None:
    def convert_row(b: Builder, call: _Call, row: Value) -> None:
        length = _Row(call.settings).length
        halves = call.halves[row]
        floats = call.floats[row]
        for i, lanes in each_vector(b, length):
            if widen:
                floats[i] = b.target.from_half((halves + i).load(lanes))
            else:
                halves[i] = b.target.to_half((floats + i).load(lanes))

    call = _Call.parameter(b)
    each_row(b, call, call.rows, _Row(call.settings).length // 4, convert_row)
