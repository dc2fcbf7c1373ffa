"""From a region to a plan: its weights are packed, and its operations become steps."""

import math
from collections.abc import Callable, Hashable, Iterable
from functools import partial

import numpy as np
import xxhash

from bitmill.graph import operations as ops
from bitmill.graph.fusion import fuse
from bitmill.graph.operations import Operation, Rows
from bitmill.graph.steps import Frame, lower
from bitmill.graph.weights import Weights
from bitmill.kernels.attention import bidirectional, dense, rope, rope_tables
from bitmill.kernels.attention.spots import Spot
from bitmill.kernels.matmul import linear
from bitmill.kernels.matmul.layout import Layout
from bitmill.kernels.matmul.packed import Packed, pack
from bitmill.kernels.recurrent import convolution, scan
from bitmill.kernels.rowwise import elementwise, embedding, grouped, norm
from bitmill.onnx.graph_view import INT64, Node, View
from bitmill.onnx.operators import MOE, QMOE, Choice, matmul_kernel
from bitmill.onnx.regions.operations import (
    BiasedLayerNorm,
    Bidirectional,
    CausalConv,
    DeltaRule,
    Gather,
    GroupQuery,
    MoeNode,
    Recurrence,
    RopeTables,
    Stateful,
    TableRope,
)
from bitmill.onnx.regions.region import Region
from bitmill.ops import arrays
from bitmill.ops.choice import choose_kernel, table_kernel
from bitmill.quant.floats import Floats
from bitmill.quant.quantized import Quantized
from bitmill.runtime.places import Argument, Buffer, Place
from bitmill.runtime.plan import Plan
from bitmill.runtime.step import Step
from bitmill.simd.types import I32, I64

_NO_TABLE = 1 << 30


class RegionPlan:
    """A region's plan copies all that it needs, since ONNX Runtime then drops its own constants."""

    def __init__(
        self, view: View, region: Region, wanted: list[str], choice: Choice, tables: dict[Hashable, Packed]
    ) -> None:
        """`tables` has the matrices that an embedding and a head could share, by their contents, from all regions."""
        self._view = view
        self._region = region
        self._choice = choice
        self._weights = Weights()
        self._tables = tables
        self._rotations: dict[RopeTables, Buffer] = {}
        self._first_steps: list[Step] = []
        self._spots = Argument(len(Spot.fields), I64)
        ids = Argument(1, I64 if view.types[region.origin] == INT64 else I32)
        self._origin = Argument(region.rows.columns) if region.rows else ids
        self.attentions: list[GroupQuery] = []
        self.recurrences: list[Recurrence] = []
        self.max_pairs = _NO_TABLE  # In tables that are fed at run time.
        self.kernels: dict[Node, str] = {}
        self.departures: dict[Node, str] = {}
        self.positions = {False: _NO_TABLE, True: _NO_TABLE}  # That the tables hold, by whether position ids are used.

        results = [region.values[name].rows for name in wanted]
        operations = region.operations(results, always=Stateful)
        self._table_shapes = {self._read(each.table).shape for each in operations if isinstance(each, Gather)}
        self._table_shapes |= {(each.outputs, each.inputs) for each in tables.values()}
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
        self.plan = Plan(
            fuse([*self._first_steps, *steps, *copies]),
            self._spots,
            self._origin,
            *outputs,
            uncut=bool(region.encoder_heads),
        )

    def _read(self, name: str) -> Quantized:
        return arrays.weights("B", self._region.matrices[name].read())

    def _pack(self, linears: Iterable[ops.MatMul]) -> None:
        for name in (each.weights for each in linears):
            node, _, bias_name = self._region.matrices[name]
            weights = self._read(name)
            bias = arrays.bias("bias", self._view.constants[bias_name]() if bias_name else None, weights.shape[:1])
            wish = "float" if weights.coding.is_plain_float else matmul_kernel(node.attributes, self._choice)
            kernel = choose_kernel(weights, wish)
            if weights.shape in self._table_shapes and kernel != "lut" and weights.order is None:
                packed = self._shared(weights, bias, kernel)
            else:
                packed = pack(weights, bias, kernel)
            self._weights.matrices[name] = packed
            self.kernels[node] = packed.layout.kernel

    def _shared(self, weights: Quantized, bias: Floats | None, kernel: str) -> Packed:
        """A head that is tied to the embedding is held once."""
        known = self._tables.get(contents := _contents(weights))
        if not known or bias is not None or known.bias is not None or known.layout != Layout.of(weights, kernel):
            self._tables[contents] = pack(weights, bias, kernel)
        return self._tables[contents]

    def _vector(self, name: str) -> Floats:
        return self._view.constants[name]().copy()

    def _ours(self, operation: Operation, results: list[Rows]) -> Operation:
        steps: Callable[..., list[Step]]
        match operation:
            case ops.RmsNorm(weights=str(name)):
                self._weights.vectors[name] = self._vector(name)
                return operation
            case ops.MatMul(weights=name) if operation.output in results:  # It cannot share a buffer with others.
                steps = partial(_alone, self._weights.matrices[name])
            case Gather():
                steps = partial(embedding.gather_steps, self._table(operation.table), self._origin)
            case ops.Slice(first=first) if operation.output in results:
                steps = partial(_copy_columns, first)
            case BiasedLayerNorm():
                weights = self._vector(operation.weights)
                bias = self._vector(operation.bias) if operation.bias else np.zeros_like(weights)
                steps = partial(_layer_norm, weights, bias, operation.epsilon)
            case Bidirectional():
                steps = partial(
                    bidirectional.steps, operation.head_size, operation.scale, operation.is_masked, self._spots
                )
            case CausalConv() | DeltaRule():
                self.recurrences.append(operation)
                steps = partial(self._recurrence, operation, len(self.recurrences) - 1)
            case TableRope() if operation.angles.cosines not in self._view.constants:
                self.max_pairs = min(self.max_pairs, operation.head_size // 2)
                steps = partial(rope_tables.fed_steps, operation.head_size, operation.interleaved, self._spots)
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
        weights = self._read(name)
        return self._tables.get(_contents(weights)) or self._shared(weights, None, table_kernel(weights, "auto"))

    def _rotation(self, own: RopeTables) -> Buffer:
        if own not in self._rotations:
            table = np.hstack([self._view.constants[name]() for name in (own.cosines, own.sines)])
            self._rotations[own] = Buffer(table.shape[1])
            self._first_steps.append(rope_tables.step(table, own.by_ids, own.axes, self._spots, self._rotations[own]))
            self.positions[own.by_ids] = min(self.positions[own.by_ids], len(table))
        return self._rotations[own]

    def _attention(self, own: GroupQuery) -> dense.Layer:
        sinks = self._vector(own.sinks) if own.sinks else None
        channels = own.heads.kv_heads * own.heads.size
        scales = np.array([np.resize(self._vector(name), channels) for name in own.cache_scales], np.float32)
        self.attentions.append(own)
        settings = (own.heads, own.scale, own.window, own.softcap, sinks, own.cache_bits)
        return dense.Layer(len(self.attentions) - 1, *settings, scales if own.cache_scales else None)

    def _recurrence(self, own: CausalConv | DeltaRule, index: int, y: Place, *inputs: Place) -> list[Step]:
        if isinstance(own, CausalConv):
            weights = self._vector(own.weights)[:, 0]
            bias = self._vector(own.bias) if own.bias else np.zeros(len(weights), np.float32)
            return [convolution.step(weights, bias, 1, own.function, index, self._spots, inputs[0], y, on_host=True)]
        q, k, v, dt, beta = inputs
        A, dt_bias = self._vector(own.A), self._vector(own.dt_bias)
        return [
            scan.step(
                own.heads,
                A=A,
                dt_bias=dt_bias,
                D=None,
                limits=(0, math.inf),
                state_offset=index,
                on_host=True,
                tokens=self._spots,
                q=q,
                k=k,
                v=v,
                dt=dt,
                beta=beta,
                y=y,
            )
        ]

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
        if own.by_sigmoids:
            assert built.mixture
            return partial(built.mixture.sigmoid_steps, self._vector(own.bias) if own.bias else None)
        return built.steps


def _alone(matrix: Packed, y: Place, x: Place) -> list[Step]:
    return [linear.step([matrix], x, y)]


def _copy_columns(first: int, y: Place, x: Place) -> list[Step]:
    return [grouped.take_step(1, first, x, y)]


def _layer_norm(weights: Floats, bias: Floats, epsilon: float, y: Place, x: Place) -> list[Step]:
    return [norm.layer_norm_step(weights, bias, epsilon, x, y)]


def _apply_rope(operation: TableRope, rotations: Place, y: Place, x: Place) -> list[Step]:
    return [rope.step(operation.head_size, x, rotations, y, interleaved=operation.interleaved)]


def _contents(weights: Quantized) -> Hashable:
    parts = [weights.stream, *(parameter.values for parameter in weights.block_parameters)]
    digests = (xxhash.xxh3_128_intdigest(np.ascontiguousarray(part).view(np.uint8).data) for part in parts)
    return weights.shape, weights.bits, weights.block_size, *digests
