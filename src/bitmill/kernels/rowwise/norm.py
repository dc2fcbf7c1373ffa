"""A decoder's steps that work on one row of floats at a time."""

from bitmill import jit
from bitmill.kernels.rowwise.activation import Activation, Swiglu, activate
from bitmill.kernels.vectors import LANES, each_vector
from bitmill.quant.floats import Floats
from bitmill.runtime.calls import Call, each_row
from bitmill.runtime.plan import Step
from bitmill.simd.builder import Builder
from bitmill.simd.records import Field, Record
from bitmill.simd.types import BYTES, F32, FLOATS
from bitmill.simd.values import Value


class _Row(Record):
    length = Field()
    weights = Field(FLOATS)
    number = Field(F32)
    activation = Field(BYTES)


def norm_step(weights: Floats, epsilon: float) -> Step:
    """Operands: x, and its `rms_norm`, which may take its place."""
    return Step(jit.native(normalize), _Row.fill(length=len(weights), weights=weights, number=epsilon))


def residual_step(length: int, scale: float) -> Step:
    """Operands: x and d. Adds scale * d to x."""
    return Step(jit.native(add_residual), _Row.fill(length=length, number=scale))


def gate_step(length: int, activation: Activation) -> Step:
    """Operands: gate and up side by side, and the activated result."""
    return Step(jit.native(apply_gate, activation.name), _Row.fill(length=length, activation=activation.record()))


def rms_norm(b: Builder, x: Value, weights: Value, out: Value, length: Value, epsilon: Value) -> None:
    """out = weights * x / sqrt(mean of x * x + epsilon)."""
    squares = {lanes: b.variable(b.constant(F32[lanes], 0)) for lanes in (LANES, 1)}
    for i, lanes in each_vector(b, length):
        part = (x + i).load(lanes)
        squares[lanes].value = b.target.fma(part, part, squares[lanes].value)
    factor = 1 / ((squares[LANES].value.sum() + squares[1].value) / length.to(F32) + epsilon).sqrt()
    for i, lanes in each_vector(b, length):
        out[i] = (x + i).load(lanes) * factor * (weights + i).load(lanes)


def _rows(call: Call, row: Value, first_operand_parts: int = 1) -> tuple[_Row, Value, Value]:
    job = _Row(call.settings)
    first, second = (call.operand(index).view(F32) for index in range(2))
    return job, first + row * job.length * first_operand_parts, second + row * job.length


def normalize(b: Builder) -> None:
    def one(b: Builder, call: Call, row: Value) -> None:
        job, x, out = _rows(call, row)
        rms_norm(b, x, job.weights, out, job.length, job.number)

    call = Call.parameter(b)
    each_row(b, call, call.rows, _Row(call.settings).length // 2, one)


def add_residual(b: Builder) -> None:
    def one(b: Builder, call: Call, row: Value) -> None:
        job, x, change = _rows(call, row)
        scale = job.number
        for i, lanes in each_vector(b, job.length):
            x[i] = b.target.fma((change + i).load(lanes), scale, (x + i).load(lanes))

    call = Call.parameter(b)
    each_row(b, call, call.rows, _Row(call.settings).length // 2, one)


def apply_gate(b: Builder, activation: str) -> None:
    def one(b: Builder, call: Call, row: Value) -> None:
        job, gate, out = _rows(call, row, 2)
        activate(b, activation, Swiglu(job.activation), gate, gate + job.length, out, job.length)

    call = Call.parameter(b)
    each_row(b, call, call.rows, _Row(call.settings).length * 2, one)
