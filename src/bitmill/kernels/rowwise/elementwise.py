"""Steps in which each output depends on the inputs in its own column. It may take the place of either."""

from bitmill.kernels.rowwise.activation import ALL_FUNCTIONS, Activation, Swiglu, activate
from bitmill.kernels.vectors import each_column
from bitmill.runtime.calls import Call, RowsOf
from bitmill.runtime.places import Place
from bitmill.runtime.rowwise import alone, row_function
from bitmill.runtime.step import RowStep, Step
from bitmill.simd import jit
from bitmill.simd.builder import Builder
from bitmill.simd.records import Field, Memory, Record
from bitmill.simd.types import F32


class _Row(Record):
    scale = Field(F32)
    slope = Field(F32)
    low = Field(F32)
    high = Field(F32)


class _Add(Call):
    x = RowsOf(F32)
    change = RowsOf(F32)
    y = RowsOf(F32)


def add_step(scale: float, x: Place, change: Place, y: Place) -> Step:
    """y = x + scale * change"""
    return _step(jit.native(add), _Row.fill(scale=scale), _Add.bind(x=x, change=change, y=y), y.width // 2)


def add(b: Builder) -> None:
    with row_function(b, _Add) as (call, row, columns):
        x = call.x[row]
        change = call.change[row]
        y = call.y[row]
        scale = _Row(call.settings).scale
        for i, lanes in each_column(b, columns):
            y[i] = b.target.fma((change + i).load(lanes), scale, (x + i).load(lanes))


class _Unary(Call):
    x = RowsOf(F32)
    y = RowsOf(F32)


def clip_step(low: float, high: float, x: Place, y: Place) -> Step:
    """y = x, kept from low to high"""
    return _step(jit.native(clip), _Row.fill(low=low, high=high), _Unary.bind(x=x, y=y), y.width // 2)


def clip(b: Builder) -> None:
    with row_function(b, _Unary) as (call, row, columns):
        x = call.x[row]
        y = call.y[row]
        low = _Row(call.settings).low
        high = _Row(call.settings).high
        for i, lanes in each_column(b, columns):
            y[i] = (x + i).load(lanes).min(high).max(low)


def activate_step(function: str, slope: float, scale: float, x: Place, y: Place) -> Step:
    """y = scale * function(slope * x)"""
    cost = y.width // 2 if function == "identity" else y.width * 2
    return _step(jit.native(apply, function), _Row.fill(slope=slope, scale=scale), _Unary.bind(x=x, y=y), cost)


def apply(b: Builder, function: str) -> None:
    with row_function(b, _Unary) as (call, row, columns):
        job = _Row(call.settings)
        x = call.x[row]
        y = call.y[row]
        slope = job.slope
        scale = job.scale
        for i, lanes in each_column(b, columns):
            y[i] = ALL_FUNCTIONS[function]((x + i).load(lanes) * slope) * scale


class _Glu(Call):
    gate = RowsOf(F32)
    up = RowsOf(F32)
    y = RowsOf(F32)


def glu_step(activation: Activation, gate: Place, up: Place, y: Place) -> Step:
    """y = activation(gate) * up"""
    return _step(jit.native(glu, activation.name), activation.record(), _Glu.bind(gate=gate, up=up, y=y), y.width * 2)


def glu(b: Builder, activation: str) -> None:
    with row_function(b, _Glu) as (call, row, (first, stop)):
        gate, up, y = (each[row] + first for each in (call.gate, call.up, call.y))
        activate(b, activation, Swiglu(call.settings), gate, up, y, stop - first)


def _step(function: int, settings: Memory, operands: list[Place], cost: int) -> Step:
    """The last operand is the output."""
    return alone(RowStep(function, settings, operands, operands[-1:], cost, by_column=operands))
