"""The operators that work on each row by itself, with no matrix."""

import math
from collections.abc import Callable

from bitmill.graph import operations as ops
from bitmill.graph.operations import Rows
from bitmill.kernels.rowwise.activation import Activation
from bitmill.onnx.regions.operations import BiasedLayerNorm
from bitmill.onnx.regions.reading import NodeReader

_AGAINST_ZERO = 1e-37  # An epsilon that changes nothing, but leaves a row of zeros as it is.


def rms_norm(r: NodeReader) -> None:
    r.only(axis=(-1,), stash_type=(1,))
    size = len(r.floats(1, rank=1))
    x = r.value(0, size)
    r.require(x.form in ("", "groups", "heads") and (x.group or x.rows.columns) == size, "weights that are broadcast")
    r.give(_normalized(r, x.rows, 1, r.attribute("epsilon", 1e-5), x.group or None), form=x.form, group=x.group)


def l2_norm(r: NodeReader) -> None:
    r.only(axis=(-1,), p=(2,))
    x = r.value(0)
    r.require(x.form in ("", "groups", "heads"), "the shape of its input")
    size = x.group or x.rows.columns
    y = r.region.add(ops.RmsNorm, [x.rows], x.rows.columns, None, _AGAINST_ZERO, size, size**-0.5, True)
    r.give(y, form=x.form, group=x.group)


def skip_rms_norm(r: NodeReader) -> None:
    total = _skip_sum(r, bias=3)
    r.give(_normalized(r, total, 2, r.attribute("epsilon", 1e-12), None))
    r.give(total, 3)


def layer_norm(r: NodeReader) -> None:
    r.only(axis=(-1,), stash_type=(1,))
    r.give(_layer_normalized(r, r.rows(0, len(r.floats(1, rank=1))), 1, r.attribute("epsilon", 1e-5)))


def skip_layer_norm(r: NodeReader) -> None:
    total = _skip_sum(r, bias=4)
    r.give(_layer_normalized(r, total, 2, r.attribute("epsilon", 1e-12)))
    r.give(total, 3)


def _skip_sum(r: NodeReader, bias: int) -> Rows:
    size = len(r.floats(2, rank=1))
    r.require(bool(r.region.nodes), "a sum of ONNX Runtime's own results")
    x, skip = r.rows(0, size), r.rows(1, size)
    if r.node.input(bias):  # It joins the matrix that made one of the two.
        is_in_x = isinstance(r.region.makers.get(x), ops.MatMul)
        x, skip = (_with_bias(r, x, bias), skip) if is_in_x else (x, _with_bias(r, skip, bias))
    return _sum(r, x, skip)


def _layer_normalized(r: NodeReader, x: Rows, weights: int, epsilon: float) -> Rows:
    """The bias is the next input."""
    bias = r.node.input(weights + 1) or None
    r.require(not bias or len(r.floats(weights + 1, rank=1)) == x.columns, "a bias that is broadcast")
    return r.region.add(BiasedLayerNorm, [x], x.columns, r.constant_name(weights), epsilon, bias)


def _normalized(r: NodeReader, x: Rows, weights: int, epsilon: float, group: int | None) -> Rows:
    return r.region.add(ops.RmsNorm, [x], x.columns, r.constant_name(weights), epsilon, group, 1.0, True)


def add(r: NodeReader) -> None:
    if constant := [index for index in range(2) if r.is_constant(index)]:
        r.give(_with_bias(r, r.rows(1 - constant[0]), constant[0]))
    else:
        first = r.rows(0)
        r.give(_sum(r, first, r.rows(1, first.columns)))


def _sum(r: NodeReader, one: Rows, other: Rows) -> Rows:
    """The older comes first, since that is the residual stream."""
    order = [r.region.rows, *r.region.makers]
    return r.region.add(ops.Add, sorted([one, other], key=order.index), one.columns, 1.0)


def _with_bias(r: NodeReader, x: Rows, index: int) -> Rows:
    region = r.region
    linear = region.makers.get(x)
    r.require(isinstance(linear, ops.MatMul) and len(r.floats(index, rank=1)) == x.columns, "this sum with a constant")
    assert isinstance(linear, ops.MatMul)
    matrix = region.matrices[linear.weights]
    r.require(not matrix.bias, "a second bias")
    return region.add(ops.MatMul, linear.inputs, x.columns, region.named(matrix._replace(bias=r.constant_name(index))))


def gated_add(r: NodeReader) -> None:
    x = r.rows(0)
    r.give(_sum(r, x, r.region.add(ops.Weigh, [r.rows(1, x.columns), r.rows(2, 1)], x.columns)))


def mul(r: NodeReader) -> None:
    if constant := [index for index in range(2) if r.is_constant(index)]:
        r.give(_scaled(r, r.rows(1 - constant[0]), r.number(constant[0])))
        return
    form = r.value(0).form
    r.require(form in ("", "transposed"), "the shape of its input")
    first = r.rows(0, forms=(form,))
    r.give(_product(r, (first, r.rows(1, first.columns, forms=(form,)))), form=form)


def div(r: NodeReader) -> None:
    x = r.rows(0)
    r.require(r.is_constant(1) and r.number(1) != 0, "a divisor that is not one number")
    r.give(_scaled(r, x, 1 / r.number(1)))


def _scaled(r: NodeReader, x: Rows, factor: float) -> Rows:
    match r.region.makers.get(x):
        case ops.Activate((inner,), function=function, slope=slope, scale=scale) if math.frexp(factor)[0] == 0.5:
            return _activated(r, inner, function, slope, scale * factor)  # A power of two changes no rounding.
    return _activated(r, x, "identity", scale=factor)


def _product(r: NodeReader, pair: tuple[Rows, Rows]) -> Rows:
    region = r.region
    for gate, up in (pair, pair[::-1]):
        match region.makers.get(gate):
            case ops.Activate((x,), function="sigmoid", slope=1, scale=1) if x is up:
                return _activated(r, x, "silu")
            case ops.Activate((x,), function=function, slope=1, scale=1):
                return region.add(ops.Glu, [x, up], up.columns, Activation(function))
    return region.add(ops.Glu, pair, pair[0].columns, Activation("identity"))


def activation(function: str) -> Callable[[NodeReader], None]:
    return lambda r: r.give(_activated(r, r.rows(0), function))


def gelu(r: NodeReader) -> None:
    r.give(_activated(r, r.rows(0), "gelu" if r.attribute("approximate") == "tanh" else "exact_gelu"))


def biased(function: str) -> Callable[[NodeReader], None]:
    return lambda r: r.give(_activated(r, _with_bias(r, r.rows(0), 1) if r.node.input(1) else r.rows(0), function))


def quick_gelu(r: NodeReader) -> None:
    alpha = r.attribute("alpha", 1.702)
    r.require(alpha != 0, "alpha=0")
    r.give(_activated(r, r.rows(0), "silu", slope=alpha, scale=1 / alpha))


def _activated(r: NodeReader, x: Rows, function: str, slope: float = 1, scale: float = 1) -> Rows:
    return r.region.add(ops.Activate, [x], x.columns, function, slope, scale, None)


def clip(r: NodeReader) -> None:
    x = r.rows(0)
    r.require(r.is_constant(1) and r.is_constant(2) and -r.number(1) == r.number(2) > 0, "limits that are not opposite")
    r.give(r.region.add(ops.Clip, [x], x.columns, r.number(2)))


def softmax(r: NodeReader) -> None:
    r.only(axis=(-1, 1))
    r.give(r.rows(0, forms=("flat",)), form="probabilities")
