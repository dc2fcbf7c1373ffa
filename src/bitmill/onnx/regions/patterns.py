"""What exporters write out in many nodes: a layer norm, GELU, an encoder's attention, and routing by sigmoids."""

import math
from typing import Any

import numpy as np

from bitmill.graph import operations as ops
from bitmill.graph.operations import Rows
from bitmill.kernels.attention.pages import LARGEST_HEAD
from bitmill.onnx.graph_view import FLOAT32
from bitmill.onnx.regions.operations import HEAD_MULTIPLE, BiasedLayerNorm, Bidirectional, MoeNode
from bitmill.onnx.regions.reading import NodeReader
from bitmill.onnx.regions.region import Region
from bitmill.onnx.regions.sizes import BATCH, TOKENS, sizes
from bitmill.onnx.regions.terms import Constant, Flat, Heads, Outside, Term

# The operators that may be parts of them.
PARTS = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Erf", "Neg", "Exp", "Log", "Reciprocal", "Clip", "IsNaN", "Where"),
    *("ReduceMean", "ReduceSum", "Softmax", "MatMul", "TopK", "GatherElements", "ScatterElements", "ConstantOfShape"),
    *("Shape", "Gather", "Slice", "Unsqueeze", "Concat", "Cast", "Reshape", "Transpose"),
}
_BY_HEAD = [0, 2, 1, 3]
_KEYS_LAST = [0, 2, 3, 1]
_NEGLIGIBLE = 1.1e-6  # What is added to a sum of sigmoids, lest it be 0.
_LEAST_SIGMOID = 1e-29  # Raising a smaller one to this changes nothing.


def completed(r: NodeReader, term: Term) -> Rows | None:
    """Returns the result of the pattern that ends in this term, if one does."""
    return _layer_norm(r, term) or _gelu(r.region, term) or _attention(r, term) or _renormalized(r.region, term)


def _layer_norm(r: NodeReader, term: Term) -> Rows | None:
    match term:
        case Term("Add", [Term("Mul", [Term("Div", [centred, spread]), Constant(weights)]), Constant(bias)]):
            pass
        case _:
            return None
    match centred, spread:
        case Term("Sub", [Rows() as x, mean]), Term("Sqrt", [Term("Add", [variance, float(epsilon)])]):
            pass
        case _:
            return None
    match _averaged(variance):
        case Term("Pow", [squared, 2]) if squared is centred and _averaged(mean) is x:
            if _is_vector(r, weights, x.columns) and _is_vector(r, bias, x.columns):
                return r.region.add(BiasedLayerNorm, [x], x.columns, weights, epsilon, bias)
    return None


def _averaged(term: Any) -> Any:
    """Returns what a term is the mean of, along its last axis."""
    match term:
        case Term("ReduceMean", [x, *_]) if term.axes() == [-1] and term.has(keepdims=(1, [1])):
            return x
    return None


def _is_vector(r: NodeReader, name: str, length: int) -> bool:
    constant = r.view.constants[name]()
    return constant.shape == (length,) and constant.dtype == np.float32


def _gelu(region: Region, term: Term) -> Rows | None:
    """x * (erf(x / sqrt 2) + 1), whichever side of it the half stands."""
    match term:
        case Term("Mul", [Rows() as outer, Term("Add", [Term("Erf", [Rows() as inner]), 1])]):
            (x, scale), (same, slope) = region.unscaled(outer), region.unscaled(inner)
            if x is same and math.isclose(slope, math.sqrt(0.5), rel_tol=1e-6):
                return region.add(ops.Activate, [x], x.columns, "exact_gelu", 1, 2 * scale, None)
    return None


def _attention(r: NodeReader, term: Term) -> Rows | None:
    match term:
        case Term("Reshape", [merged, shape]) if term.has(allowzero=(0, [0])):
            pass
        case _:
            return None
    match _unreshaped(_permuted(merged, _BY_HEAD)):
        case Term("MatMul", [odds, values]):
            scores = _softmax_of(odds)
        case _:
            return None
    mask = ""
    match scores:
        case Term("Add", [unmasked, Outside(name)]) if r.view.types.get(name, FLOAT32) == FLOAT32:
            scores, mask = unmasked, name
    product, scale = _without_factors(scores)
    match product:
        case Term("MatMul", [queries, keys]):
            (queries, query_scale), (keys, key_scale) = _without_factors(queries), _without_factors(keys)
        case _:
            return None
    match _permuted(queries, _BY_HEAD), _permuted(keys, _KEYS_LAST), _permuted(values, _BY_HEAD), sizes(shape):
        case Heads(q, size), Heads(k, key_size), Heads(v, value_size), [batch, tokens, width]:
            is_alike = size == key_size == value_size and q.columns == k.columns == v.columns
            is_whole = batch in (0, BATCH) and tokens in (0, TOKENS, -1) and width in (q.columns, -1)
            if is_alike and is_whole and size % HEAD_MULTIPLE == 0 and size <= LARGEST_HEAD:
                r.share("encoder_heads", q.columns // size)
                if mask:
                    r.share("mask", mask)
                return r.region.add(
                    Bidirectional, [q, k, v], q.columns, size, scale * query_scale * key_scale, bool(mask)
                )
    return None


def _permuted(term: Any, order: list[int]) -> Any:
    match term:
        case Term("Transpose", [x]) if term.has(perm=(None, [order])):
            return x
    return None


def _unreshaped(term: Any) -> Any:
    """Looks through a Reshape that changes nothing."""
    match term:
        case Term("Reshape", [x, shape]):
            match sizes(Term("Shape", (x,), term.node)):
                case [batch, heads, *rest] if sizes(shape) in ([batch, heads, *rest], [batch, -1, *rest]):
                    return x
    return term


def _softmax_of(odds: Any) -> Any:
    match odds:
        case Term("Where", [Term("IsNaN", [tested]), 0, kept]) if tested is kept:  # Only padding can be all masked.
            return _softmax_of(kept)
        case Term("Softmax", [scores]) if odds.has(axis=(None, [3, -1])):
            return scores
    return None


def _without_factors(term: Any) -> tuple[Any, float]:
    """Returns a term without the number that it is multiplied or divided by, and that factor."""
    match term:
        case Term("Mul" | "Div" as operator, [x, by]):
            match sizes(by):
                case float(factor) | [float(factor)] if factor:
                    return x, factor if operator == "Mul" else 1 / factor
    return term, 1.0


def sigmoid_routing(r: NodeReader, term: Any, k: int) -> tuple[Rows, str | None] | None:
    """Finds router_probs that hold the logarithms of the k chosen experts' sigmoids. Returns its logits and bias."""
    match term:
        case Term(
            "ScatterElements",
            [
                Term("ConstantOfShape", [Term("Shape", [scores])], filler),
                choice,
                Term("Log", [Term("Clip", [chosen, float(floor)])]),
            ],
        ) if term.has(axis=(0, [1, -1]), reduction=("none", ["none"])):
            is_excluding = 0 < floor < _LEAST_SIGMOID and np.all(filler.attributes.get("value", 0) <= -1000)
            if is_excluding and (found := _chosen_sigmoids(chosen, k)) and chosen.inputs == (scores, choice):
                return found if found[1] is None or _is_vector(r, found[1], found[0].columns) else None
    return None


def _chosen_sigmoids(term: Any, k: int) -> tuple[Rows, str | None] | None:
    match term:
        case Term("GatherElements", [scores, Term("TopK", [merits, [count]], output=1) as choice]) if count == k:
            if not term.has(axis=(0, [1, -1])) or not choice.has(axis=(-1, [1, -1]), largest=(1, [1])):
                return None
        case _:
            return None
    bias: str | None = None
    match merits:
        case Term("Add", [unbiased, Constant(name)]):
            merits, bias = unbiased, name
    match scores:
        case Term("Reciprocal", [Term("Add", [Term("Exp", [Term("Neg", [Flat(logits)])]), 1])]) if merits is scores:
            return logits, bias
    return None


def _renormalized(region: Region, term: Term) -> Rows | None:
    """Such experts' result is multiplied by sum / (sum + a trifle), and perhaps by a number."""
    match term:
        case Term("Mul", [Rows() as y, Term("Reshape", [share, shape])]) if sizes(shape) == [BATCH, TOKENS, 1]:
            share, scale = _without_factors(share)
            experts = region.makers.get(y)
        case _:
            return None
    match share, experts:
        case Term("Div", [Term("ReduceSum", [chosen, *_]) as total, Term("Add", [same, float(trifle)])]), MoeNode():
            assert isinstance(experts, MoeNode)
            is_own = _chosen_sigmoids(chosen, experts.attributes.get("k", 1)) == (experts.inputs[1], experts.bias)
            if is_own and same is total and total.axes() == [-1] and 0 <= trifle < _NEGLIGIBLE:
                return y if scale == 1 else region.add(ops.Activate, [y], y.columns, "identity", 1, scale, None)
    return None
