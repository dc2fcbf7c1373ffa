"""Norms. y may take x's place.

RMS norm:    y = weights * x / sqrt(mean of x * x + epsilon), for each group of a row
layer norm:  y = weights * d / sqrt(mean of d * d + epsilon) + bias, with d = x - mean of x
Gaussian top-k:  y = max(d - cutoff * sqrt(mean of d * d), 0)
"""

from bitmill.kernels.vectors import LANES, dot_product, each_vector, row_sum
from bitmill.quant.floats import Floats
from bitmill.runtime.calls import Call, RowsOf
from bitmill.runtime.places import Place
from bitmill.runtime.rowwise import alone, row_function
from bitmill.runtime.step import RowStep, Step
from bitmill.simd import jit
from bitmill.simd.builder import Builder
from bitmill.simd.records import Field, Record
from bitmill.simd.types import F32, FLOATS
from bitmill.simd.values import Value


class _Call(Call):
    x = RowsOf(F32)
    y = RowsOf(F32)


class _Norm(Record):
    group = Field()
    weights = Field(FLOATS)
    weights_step = Field()  # 1 if each group has weights of its own, and 0 if they share.
    bias = Field(FLOATS)
    epsilon = Field(F32)
    cutoff = Field(F32)


def step(weights: Floats, group: int, epsilon: float, x: Place, y: Place) -> Step:
    assert x.width % group == 0 and len(weights) in (group, x.width)
    settings = _Norm.fill(group=group, weights=weights, weights_step=len(weights) > group, epsilon=epsilon)
    by_column = [x, y]
    return alone(RowStep(jit.native(rms_norm), settings, _Call.bind(x=x, y=y), [y], x.width // 2, by_column, group))


def rms_norm(b: Builder) -> None:
    with row_function(b, _Call) as (call, row, columns):
        job = _Norm(call.settings)
        group = job.group
        with b.loop(*columns, group) as first:
            x = call.x[row] + first
            y = call.y[row] + first
            weights = job.weights + first * job.weights_step
            with b.loop(0, group, LANES) as i:  # In decode they come from memory, while the squares are summed.
                (weights + i).prefetch()
            factor = _inverse_rms(b, x, group, job.epsilon)
            for i, lanes in each_vector(b, group):
                y[i] = (x + i).load(lanes) * factor * (weights + i).load(lanes)


def layer_norm_step(weights: Floats, bias: Floats, epsilon: float, x: Place, y: Place) -> Step:
    assert x.width == len(weights) == len(bias)
    settings = _Norm.fill(group=x.width, weights=weights, bias=bias, epsilon=epsilon)
    return alone(RowStep(jit.native(layer_norm), settings, _Call.bind(x=x, y=y), [y], x.width))


def layer_norm(b: Builder) -> None:
    with row_function(b, _Call) as (call, row, _):
        job = _Norm(call.settings)
        length = job.group
        weights = job.weights
        bias = job.bias
        y = call.y[row]
        _centre(b, call.x[row], y, length)
        factor = _inverse_rms(b, y, length, job.epsilon)
        for i, lanes in each_vector(b, length):
            y[i] = b.target.fma((y + i).load(lanes) * factor, (weights + i).load(lanes), (bias + i).load(lanes))


def gaussian_top_k_step(cutoff: float, x: Place, y: Place) -> Step:
    settings = _Norm.fill(group=x.width, cutoff=cutoff)
    return alone(RowStep(jit.native(gaussian_top_k), settings, _Call.bind(x=x, y=y), [y], x.width))


def gaussian_top_k(b: Builder) -> None:
    with row_function(b, _Call) as (call, row, _):
        job = _Norm(call.settings)
        length = job.group
        y = call.y[row]
        _centre(b, call.x[row], y, length)
        threshold = job.cutoff * (dot_product(b, y, y, length) / length.to(F32)).sqrt()
        for i, lanes in each_vector(b, length):
            y[i] = ((y + i).load(lanes) - threshold).max(0)


def _centre(b: Builder, x: Value, y: Value, length: Value) -> None:
    mean = row_sum(b, length, lambda total, i, lanes: total + (x + i).load(lanes)) / length.to(F32)
    for i, lanes in each_vector(b, length):
        y[i] = (x + i).load(lanes) - mean


def _inverse_rms(b: Builder, x: Value, count: Value, epsilon: Value) -> Value:
    return 1 / (dot_product(b, x, x, count) / count.to(F32) + epsilon).sqrt()
