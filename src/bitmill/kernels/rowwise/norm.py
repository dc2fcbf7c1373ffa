"""y = weights * x / sqrt(mean of x * x + epsilon), for each group of a row that is as long as the weights."""

from bitmill import jit
from bitmill.kernels.vectors import LANES, each_vector
from bitmill.quant.floats import Floats
from bitmill.runtime.calls import Call, RowsOf, each_row
from bitmill.runtime.places import Place
from bitmill.runtime.plan import Step
from bitmill.simd.builder import Builder
from bitmill.simd.records import Field, Record
from bitmill.simd.types import F32, FLOATS
from bitmill.simd.values import Value


class _Call(Call):
    x = RowsOf(F32)
    y = RowsOf(F32)


class _Norm(Record):
    length = Field()
    group = Field()
    weights = Field(FLOATS)
    epsilon = Field(F32)


def step(weights: Floats, epsilon: float, x: Place, y: Place) -> Step:
    """y may take x's place."""
    assert x.width % len(weights) == 0
    settings = _Norm.fill(length=x.width, group=len(weights), weights=weights, epsilon=epsilon)
    return Step(jit.native(rms_norm), settings, _Call.bind(x=x, y=y))


def rms_norm(b: Builder) -> None:
    call = _Call.parameter(b)
    each_row(b, call, call.rows, _Norm(call.settings).length // 2, _normalize_row)


def _normalize_row(b: Builder, call: _Call, row: Value) -> None:
    job = _Norm(call.settings)
    group = job.group
    weights = job.weights
    with b.loop(0, job.length, group) as first:
        x = call.x[row] + first
        y = call.y[row] + first
        squares = {lanes: b.variable(b.constant(F32[lanes], 0)) for lanes in (LANES, 1)}
        for i, lanes in each_vector(b, group):
            part = (x + i).load(lanes)
            squares[lanes].value = b.target.fma(part, part, squares[lanes].value)
        factor = 1 / ((squares[LANES].value.sum() + squares[1].value) / group.to(F32) + job.epsilon).sqrt()
        for i, lanes in each_vector(b, group):
            y[i] = (x + i).load(lanes) * factor * (weights + i).load(lanes)
