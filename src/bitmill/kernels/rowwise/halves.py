"""Steps that convert rows between float16 and float32."""

from bitmill import jit
from bitmill.kernels.vectors import each_vector
from bitmill.runtime.calls import Call, each_row
from bitmill.runtime.plan import Step
from bitmill.simd.builder import Builder
from bitmill.simd.records import Field, Record
from bitmill.simd.types import F32, U16
from bitmill.simd.values import Value


class _Row(Record):
    length = Field()


def step(length: int, *, widen: bool) -> Step:
    """Operands: the float16 rows, and the float32 rows."""
    return Step(jit.native(convert, widen), _Row.fill(length=length))


def convert(b: Builder, widen: bool) -> None:
    def convert_row(b: Builder, call: Call, row: Value) -> None:
        length = _Row(call.settings).length
        halves, floats = call.operand(0).view(U16) + row * length, call.operand(1).view(F32) + row * length
        for i, lanes in each_vector(b, length):
            if widen:
                floats[i] = b.target.from_half((halves + i).load(lanes))
            else:
                halves[i] = b.target.to_half((floats + i).load(lanes))

    call = Call.parameter(b)
    each_row(b, call, call.rows, _Row(call.settings).length // 4, convert_row)
