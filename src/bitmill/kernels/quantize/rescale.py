"""y = weight * its row's factor * its column's factor"""

from bitmill.kernels.vectors import each_vector
from bitmill.runtime.calls import Call, RowsOf, each_row
from bitmill.simd.builder import Builder
from bitmill.simd.records import Field, Record
from bitmill.simd.types import F32, FLOATS
from bitmill.simd.values import Value


class Columns(Record):
    inputs = Field()
    factors = Field(FLOATS)


class RescaleCall(Call):
    weights = RowsOf(F32)
    row_factors = RowsOf(F32)
    y = RowsOf(F32)


def rescale(b: Builder) -> None:
    def rescale_row(b: Builder, call: RescaleCall, row: Value) -> None:
        job = Columns(call.settings)
        weights, y, factors, own = call.weights[row], call.y[row], job.factors, call.row_factors[row][0]
        for i, lanes in each_vector(b, job.inputs):
            y[i] = (weights + i).load(lanes) * own * (factors + i).load(lanes)

    call = RescaleCall.parameter(b)
    each_row(b, call, call.rows, Columns(call.settings).inputs, rescale_row)
