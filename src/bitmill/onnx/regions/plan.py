"""From a region to a plan: its weights are packed, and its operations become steps."""

from collections.abc import Callable, Hashable, Iterable
from functools import partial

import numpy as np
import xxhash

from bitmill.graph import operations as ops
from bitmill.graph.fusion import fuse
from bitmill.graph.operations import Operation, Rows
from bitmill.graph.steps import Frame, lower
from bitmill.graph.weights import Weights
from bitmill.kernels.attention import dense, rope, rope_tables
from bitmill.kernels.matmul import linear
from bitmill.kernels.matmul.packed import Packed, pack
from bitmill.kernels.rowwise import elementwise, embedding
from bitmill.onnx.graph_view import INT64, Node, View
from bitmill.onnx.operators import MOE, QMOE, Choice, matmul_kernel
from bitmill.onnx.regions.operations import Gather, GroupQuery, MoeNode, RopeTables, TableRope
from bitmill.onnx.regions.region import Region
from bitmill.ops import arrays
from bitmill.ops.choice import choose_kernel
from bitmill.quant.quantized import Quantized
from bitmill.runtime.places import Argument, Buffer, Place
from bitmill.runtime.plan import Plan
from bitmill.runtime.step import Step
from bitmill.simd.types import I32, I64

_NO_TABLE = 1 << 30


class RegionPlan:
    """A region's plan copies all that it needs, since ONNX Runtime then drops its own constants."""

    def __init__(self, view: View, region: Region, wanted: list[str], choice: Choice) -> None:
        self._view = view
        self._region = region
        self._choice = choice
        self._weights = Weights()
        self._tables: dict[Hashable, Packed] = {}  # Matrices that an embedding could share, by their contents.
        self._rotations: dict[RopeTables, Buffer] = {}
        self._first_steps: list[Step] = []
        self._spots = Argument(len(dense.Spot.fields), I64)
        ids = Argument(1, I64 if view.types[region.origin] == INT64 else I32)
        self._origin = Argument(region.rows.columns) if region.rows else ids
        self.attentions: list[GroupQuery] = []
        self.kernels: dict[Node, str] = {}
        self.departures: dict[Node, str] = {}
        self.positions = {False: _NO_TABLE, True: _NO_TABLE}  # That the tables hold, by whether position ids are used.

        results = [region.values[name].rows for name in wanted]
        operations = region.operations(results, always=GroupQuery)
        self._table_shapes = {self._read(each.table).shape for each in operations if isinstance(each, Gather)}
        self._pack([each for each in operations if isinstance(each, ops.MatMul)])
        outputs = [Argument(rows.columns) for rows in results]
        places: dict[Rows, Place] = {region.rows: self._origin} if region.rows else {}
        copies = []
        for rows, output in zip(results, outputs, strict=True):
            if (first := places.setdefault(rows, output)) is not output:
                copies.append(elementwise.activate_step("identity", 1, 1, first, output))
        frame = Frame(region.graph, 16, self._spots, {}, Buffer(1))
        lowered = lower(frame, [self._ours(each, results) for each in operations], self._weights, places)
        steps = [step for _, own in lowered for step in own]
        self.plan = Plan(fuse([*self._first_steps, *steps, *copies]), self._spots, self._origin, *outputs)

    def _read(self, name: str) -> Quantized:
        return arrays.weights("B", self._region.matrices[name].read())

    def _pack(self, linears: Iterable[ops.MatMul]) -> None:
        for name in (each.weights for each in linears):
            node, _, bias_name = self._region.matrices[name]
            weights = self._read(name)
            bias = arrays.bias("bias", self._view.constants[bias_name]() if bias_name else None, weights.shape[:1])
            wish = "float" if weights.coding.is_plain_float else matmul_kernel(node.attributes, self._choice)
            packed = pack(weights, bias, choose_kernel(weights, wish))
            self._weights.matrices[name] = packed
            self.kernels[node] = packed.layout.kernel
            if weights.shape in self._table_shapes and packed.layout.kernel != "lut" and weights.order is None:
                self._tables[_contents(weights)] = packed

    def _ours(self, operation: Operation, results: list[Rows]) -> Operation:
        steps: Callable[..., list[Step]]
        match operation:
            case ops.RmsNorm(weights=str(name)):
                self._weights.vectors[name] = self._view.constants[name]().copy()
                return operation
            case ops.MatMul(weights=name) if operation.output in results:  # It cannot share a buffer with others.
                steps = partial(_alone, self._weights.matrices[name])
            case Gather():
                steps = partial(embedding.gather_steps, self._table(operation.table), self._origin)
            case TableRope():
                steps = partial(_apply_rope, operation, self._rotation(operation.angles))
            case GroupQuery():
                steps = partial(self._attention(operation).steps, self._spots)
            case MoeNode():
                steps = self._mixture(operation)
            case _:
                return operation
        return ops.Foreign(operation.inputs, operation.output, steps)

    def _table(self, name: str) -> Packed:
        """An embedding that is tied to the head is held once."""
        weights = self._read(name)
        return self._tables.get(_contents(weights)) or pack(weights, None, "dot")

    def _rotation(self, own: RopeTables) -> Buffer:
        if own not in self._rotations:
            table = np.hstack([self._view.constants[name]() for name in (own.cosines, own.sines)])
            self._rotations[own] = Buffer(table.shape[1])
            self._first_steps.append(rope_tables.step(table, own.by_ids, self._spots, self._rotations[own]))
            self.positions[own.by_ids] = min(self.positions[own.by_ids], len(table))
        return self._rotations[own]

    def _attention(self, own: GroupQuery) -> dense.Layer:
        sinks = self._view.constants[own.sinks]().copy() if own.sinks else None
        self.attentions.append(own)
        return dense.Layer(len(self.attentions) - 1, own.heads, own.scale, own.window, own.softcap, sinks)

    def _mixture(self, own: MoeNode) -> Callable[..., list[Step]]:
        operator = QMOE if own.node.operator == QMOE.name else MOE
        connected = [role for role, name in zip(operator.inputs, own.node.inputs, strict=False) if name]
        if departure := operator.review(own.attributes, connected):
            self.departures[own.node] = departure
        tensors = {role: self._view.constants[name]() for role, name in own.constants.items()}
        built = operator.build(tensors | own.attributes, self._choice)
        if [built.widths[role] for role in ("input", "router_probs")] != [rows.columns for rows in own.inputs]:
            raise ValueError(f"the experts of {own.node.name!r} do not fit its input and router_probs.")
        self.kernels[own.node] = built.kernel
        return built.steps


def _alone(matrix: Packed, y: Place, x: Place) -> list[Step]:
    return [linear.step([matrix], x, y)]


def _apply_rope(operation: TableRope, rotations: Place, y: Place, x: Place) -> list[Step]:
    return [rope.step(operation.head_size, x, rotations, y, interleaved=operation.interleaved)]


def _contents(weights: Quantized) -> Hashable:
    parts = [weights.stream, *(parameter.values for parameter in weights.block_parameters)]
    digests = (xxhash.xxh3_128_intdigest(np.ascontiguousarray(part).view(np.uint8).data) for part in parts)
    return weights.shape, weights.bits, weights.block_size, *digests
