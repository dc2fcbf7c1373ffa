"""The operators that hold matrices."""

from functools import partial
from typing import Any

import numpy as np

from bitmill.base import checks
from bitmill.graph import operations as ops
from bitmill.onnx.graph_view import FLOAT32, INT4, INT32, INT64, UINT4, UINT8
from bitmill.onnx.regions.operations import Gather, MoeNode
from bitmill.onnx.regions.patterns import sigmoid_routing
from bitmill.onnx.regions.reading import NodeReader
from bitmill.onnx.regions.region import NodeMatrix
from bitmill.onnx.tensors import nbits, qmoe
from bitmill.quant.quantized import Quantized

_ROUTER_WEIGHTS = qmoe.INPUTS.index("router_weights")


def matmul_nbits(r: NodeReader) -> None:
    stated = {name: r.attribute(name, 0) for name in ("K", "N", "block_size")} | {"bits": r.attribute("bits", 4)}
    r.attribute("accuracy_level")
    r.only(weight_prepacked=(0,))
    r.require(stated["K"] > 0 and stated["N"] > 0, "an empty matrix")
    x = r.rows(0, stated["K"])
    *tensors, bias = (r.constant_name(index) if r.node.input(index) or index < 3 else "" for index in range(1, 6))

    def read() -> Quantized:
        arrays: list[Any] = [r.view.constants[name]() if name else None for name in tensors]
        return nbits.read_nbits(*arrays, **stated)

    r.changes["has_weights"] = True
    r.give(r.region.add(ops.MatMul, [x], stated["N"], r.region.named(NodeMatrix(r.node, read, bias))))


def matmul(r: NodeReader) -> None:
    """Takes a MatMul for a router, or a head in floats."""
    r.require(r.is_constant(1) and bool(r.region.nodes), "a product of floats by itself")
    inputs, outputs = r.floats(1, rank=2).shape
    matrix = NodeMatrix(r.node, partial(_transposed, r))
    r.give(r.region.add(ops.MatMul, [r.rows(0, inputs)], outputs, r.region.named(matrix)))


def _transposed(r: NodeReader) -> Any:
    return r.constant(1).T


def gather_block_quantized(r: NodeReader) -> None:
    bits = r.attribute("bits", 4)
    block_size = r.attribute("block_size", 128)
    r.only(gather_axis=(0, -2), quantize_axis=(1, -1))
    kind = r.view.types.get(r.node.input(0))
    r.require((kind == UINT8 and bits in (2, 4, 8)) or (kind in (INT4, UINT4) and bits == 4), "a table of this type")
    r.require(r.view.types.get(r.node.input(2)) == FLOAT32, "scales that are not float32")
    _require_ids(r)
    shape = r.constant(0).shape
    r.require(len(shape) == 2 and 0 < shape[0] <= checks.MAX_OUTPUTS, "a table of this shape")
    columns = shape[1] * 8 // bits
    r.require(columns > 0 and columns % block_size == 0 and block_size % 16 == 0, "rows that end inside a block")
    r.floats(2, rank=2)
    has_zeros = bool(r.node.input(3)) and r.constant(3).dtype == np.uint8
    r.require(not has_zeros or columns // block_size * bits % 8 == 0, "zero points that end inside a byte")

    def read() -> Quantized:
        codes = r.constant(0).reshape(shape[0], columns // block_size, -1)
        zeros = r.constant(3) if has_zeros else None
        if kind == INT4:  # Adding 8 to a signed nibble flips its top bit.
            codes, zeros = codes ^ 0x88, None if zeros is None else zeros ^ 0x88
        elif kind == UINT4 and zeros is None:
            zeros = np.zeros_like(r.constant(2))
        return nbits.read_nbits(
            codes, r.constant(2), zeros, None, K=columns, N=shape[0], block_size=block_size, bits=bits
        )

    r.changes["has_weights"] = True
    r.give(r.region.add(Gather, [], columns, r.region.named(NodeMatrix(r.node, read))))


def gather(r: NodeReader) -> None:
    """Takes an embedding in floats. A session does not, since ONNX Runtime maps it and reads only the rows it needs."""
    r.only(axis=(0,))
    _require_ids(r)
    columns = r.floats(0, rank=2).shape[1]
    r.give(r.region.add(Gather, [], columns, r.region.named(NodeMatrix(r.node, partial(r.constant, 0)))))


def _require_ids(r: NodeReader) -> None:
    r.require(r.region.origin == r.node.input(1) and r.view.types.get(r.region.origin) in (INT32, INT64), "its indices")
    r.from_outside(1, r.view.types[r.region.origin])


def mixture(r: NodeReader) -> None:
    roles = qmoe.INPUTS if r.node.operator == "QMoE" else qmoe.FLOAT_INPUTS
    x = r.rows(0)
    sigmoids = sigmoid_routing(r, r.operand(1), r.attribute("k", 1))
    logits, bias = sigmoids or (r.rows(1, forms=("", "flat")), None)
    if sigmoids:
        r.only(use_sparse_mixer=(0,))
        r.require(r.attribute("normalize_routing_weights") == 1 and not r.node.input(_ROUTER_WEIGHTS), "this routing")
    attributes = {name: r.attribute(name) for name in qmoe.ATTRIBUTES if name in r.node.attributes}
    if r.node.operator == "MoE":  # ONNX Runtime ignores it, and nothing would say that bitmill does not.
        r.only(use_sparse_mixer=(0,), swiglu_limit_after_activation=(0,))
    if r.node.input(_ROUTER_WEIGHTS):  # A softmax of all the logits is how stock is kept from normalizing.
        r.require(r.rows(_ROUTER_WEIGHTS, forms=("probabilities",)) is logits, "router_weights of other logits")
        r.only(use_sparse_mixer=(0,))
        attributes.setdefault("normalize_routing_weights", 0)
    connected = {role: index for index, role in enumerate(roles) if r.node.input(index)}
    constants = {role: r.constant_name(index) for role, index in connected.items() if role not in qmoe.ACTIVATIONS}
    r.changes["has_weights"] = True
    r.give(r.region.add(MoeNode, [x, logits], x.columns, r.node, constants, attributes, bool(sigmoids), bias))
