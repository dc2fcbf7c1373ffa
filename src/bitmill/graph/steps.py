"""From operations to native steps.

Matrices that follow each other on one input become one step, which packs that input once. An operation that works
column by column overwrites an input that nothing reads again, and a buffer is used again once its rows are dead.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import accumulate, groupby

import numpy as np

from bitmill.graph import operations as ops
from bitmill.graph.operations import Operation, Rows
from bitmill.graph.recording import Graph
from bitmill.graph.weights import Weights
from bitmill.kernels.attention import flash, index, pages, rope
from bitmill.kernels.experts.routing import Router
from bitmill.kernels.matmul import heads, linear
from bitmill.kernels.recurrent import convolution, scan
from bitmill.kernels.rowwise import elementwise, embedding, grouped, norm, position_embedding
from bitmill.quant.floats import Floats
from bitmill.runtime.places import Argument, Buffer, Columns, Place, as_columns, overlap, split
from bitmill.runtime.step import Step
from bitmill.simd.types import F32, I32, I64, Type

_IN_PLACE = (
    ops.RmsNorm,
    ops.LayerNorm,
    ops.GaussianTopK,
    ops.Add,
    ops.Clip,
    ops.Clamp,
    ops.Activate,
    ops.Weigh,
    ops.PositionEmbedding,
    ops.ApplyRope,
    ops.Convolve,
)


@dataclass
class Frame:
    """What all of a model's steps share."""

    graph: Graph
    kv_bits: int
    tokens: Argument
    given: Mapping[Hashable, Place]  # By RoPE, or by the operation that looks rows up.
    stream: Place
    columns: dict[Operation, int] = field(default_factory=dict)  # Of the page tables.
    index_columns: dict[Operation, int] = field(default_factory=dict)
    column_count: int = 0
    state_offsets: dict[Operation, int] = field(default_factory=dict)
    buffers: list[Buffer] = field(default_factory=list)


def lower(
    frame: Frame, operations: Sequence[Operation], weights: Weights, places: Mapping[Rows, Place]
) -> Iterator[tuple[Operation, list[Step]]]:
    """Each operation and its steps. Matrices that share a step go by the first of them."""
    walk = _Walk(frame, operations, weights, places)
    for _, group in groupby(operations, lambda each: each.inputs if isinstance(each, ops.MatMul) else each):
        members = list(group)
        matrices = [each for each in members if isinstance(each, ops.MatMul)]
        yield members[0], [walk.linear(matrices)] if matrices else walk.other(members[0])
        del walk.waiting[: len(members)]


class _Walk:
    def __init__(
        self, frame: Frame, operations: Sequence[Operation], weights: Weights, places: Mapping[Rows, Place]
    ) -> None:
        self.waiting = list(operations)
        self._frame = frame
        self._weights = weights
        self._places = dict(places)

    def linear(self, operations: list[ops.MatMul]) -> Step:
        matrices = [self._weights.matrices[operation.weights] for operation in operations]
        widths = [matrix.outputs for matrix in matrices]
        y = self._places.get(operations[0].output) or self._buffer(sum(widths))
        assert y.width == sum(widths)
        self._places |= dict(zip((operation.output for operation in operations), split(y, widths), strict=True))
        return linear.step(matrices, self._places[operations[0].inputs[0]], y)

    def other(self, operation: Operation) -> list[Step]:
        frame = self._frame
        weights = self._weights
        vectors = weights.vectors
        inputs = [self._places[rows] for rows in operation.inputs]
        y = self._output(operation)
        match operation, inputs:
            case ops.Slice() | ops.LookUp() | ops.InputHiddenStates(), _:
                return []
            case ops.Foreign(), _:
                return operation.steps(y, *inputs)
            case ops.Embed(), []:
                return [embedding.step(weights.matrices[operation.table], operation.scale, frame.tokens, y)]
            case ops.PositionEmbedding(), [x]:
                return [position_embedding.step(vectors[operation.table], operation.by, frame.tokens, x, y)]
            case ops.Concat(groups=groups), _:
                offsets = accumulate((x.width // groups for x in inputs), initial=0)
                return [grouped.copy_step(groups, offset, x, y) for x, offset in zip(inputs, offsets, strict=False)]
            case ops.GroupSlice(), [x]:
                return [grouped.take_step(operation.groups, operation.first, x, y)]
            case ops.HeadMatMul(), [x]:
                return [heads.step(weights.matrices[operation.weights], x, y)]
            case ops.RmsNorm(weights=name), [x]:
                group = operation.group or x.width
                factors = vectors[name] if name else np.ones(group, np.float32)
                return [norm.step(factors * operation.scale, group, operation.epsilon, x, y)]
            case ops.LayerNorm(weights=name), [x]:
                bias = vectors.get(f"{name}_bias", np.zeros(x.width, np.float32))
                return [norm.layer_norm_step(vectors[name], bias, operation.epsilon, x, y)]
            case ops.GaussianTopK(), [x]:
                return [norm.gaussian_top_k_step(operation.cutoff, x, y)]
            case ops.Add(), [x, change]:
                return [elementwise.add_step(operation.scale, x, change, y)]
            case ops.Clip(), [x]:
                return [elementwise.clip_step(-operation.limit, operation.limit, x, y)]
            case ops.Clamp(low=low, high=high), [x]:
                return [elementwise.clip_step(float(vectors[low][0]), float(vectors[high][0]), x, y)]
            case ops.Activate(), [x]:
                scale = operation.scale * (float(vectors[operation.gain][0]) if operation.gain else 1)
                return [elementwise.activate_step(operation.function, operation.slope, scale, x, y)]
            case ops.Glu(), [gate, up]:
                return [elementwise.glu_step(operation.activation, gate, up, y)]
            case ops.Weigh(), [x, gains]:
                return [grouped.weigh_step(x, gains, y)]
            case ops.Dot(), [x, other]:
                return [grouped.dot_step(x, other, y)]
            case ops.ApplyRope(), [x]:
                return [rope.step(operation.rope.head_size, x, frame.given[operation.rope], y)]
            case ops.Attention(), _:
                return self._attention(operation, inputs, y)
            case ops.Convolve(), [x]:
                return [self._convolution(operation, x, y)]
            case ops.Scan(), _:
                return [self._scan(operation, inputs, y)]
            case ops.Experts(), [x, logits]:
                return self._experts(operation, x, logits, y)
        raise NotImplementedError(operation)

    def _attention(self, operation: ops.Attention, inputs: list[Place], y: Place) -> list[Step]:
        frame = self._frame
        paged = (operation.heads, frame.kv_bits, frame.columns[operation], frame.column_count)
        steps = [] if operation.source else [pages.append_step(*paged, frame.tokens, *inputs[1:3])]
        visible = None
        if operation.index:
            visible = self._buffer(-(-frame.graph.context // pages.PAGE), I64)
            q, k = inputs[3:]
            column = frame.index_columns[operation]
            steps.append(index.step(operation.index, column, frame.column_count, frame.tokens, q, k, visible))
        bias = self._vector(operation.bias)
        attending = flash.step(
            *paged,
            scale=operation.scale,
            window=operation.window,
            sinks=self._vector(operation.sinks),
            tokens=frame.tokens,
            q=inputs[0],
            y=y,
            by_distance=None if bias is None else bias[list(operation.buckets)].T.copy(),
            visible=visible,
            softcap=operation.softcap,
            is_causal=frame.graph.is_causal,
        )
        return [*steps, attending]

    def _convolution(self, operation: ops.Convolve, x: Place, y: Place) -> Step:
        vectors = self._weights.vectors
        taps = operation.taps
        weights = vectors[operation.weights] if operation.weights else np.full((x.width, taps), 1 / taps, np.float32)
        bias = vectors.get(f"{operation.weights}_bias", np.zeros(x.width, np.float32))
        offset = self._frame.state_offsets[operation]
        return convolution.step(weights, bias, operation.dilation, operation.function, offset, self._frame.tokens, x, y)

    def _scan(self, operation: ops.Scan, inputs: list[Place], y: Place) -> Step:
        return scan.step(
            operation.heads,
            A=self._weights.vectors[operation.A],
            dt_bias=self._weights.vectors[operation.dt_bias],
            D=self._vector(operation.D),
            limits=operation.limits,
            state_offset=self._frame.state_offsets[operation],
            on_host=False,
            tokens=self._frame.tokens,
            y=y,
            **dict(zip(("q", "k", "v", "dt", "beta"), inputs, strict=False)),
        )

    def _experts(self, operation: ops.Experts, x: Place, logits: Place, y: Place) -> list[Step]:
        mixture = self._weights.mixtures[operation.stem]
        chosen = self._buffer(operation.routing.k, I32)
        gains = self._buffer(operation.routing.k)
        router = router_of(operation, mixture.experts, self._weights.vectors)
        return [router.step(logits, chosen, gains), mixture.step(x, chosen, gains, y)]

    def _vector(self, name: str | None) -> Floats | None:
        return self._weights.vectors[name] if name else None

    def _output(self, operation: Operation) -> Place:
        if operation.output not in self._places:
            self._places[operation.output] = self._new_place(operation)
        return self._places[operation.output]

    def _new_place(self, operation: Operation) -> Place:
        if isinstance(operation, ops.LookUp | ops.InputHiddenStates):
            return self._frame.given[operation]
        if isinstance(operation, ops.Slice):
            whole = as_columns(self._places[operation.inputs[0]])
            return Columns(whole.region, whole.first + operation.first, operation.output.columns)
        if isinstance(operation, _IN_PLACE):
            x = self._places[operation.inputs[0]]
            # Of a caller's arrays, only the residual stream is overwritten, and only by a sum.
            adds_to_stream = x == self._frame.stream and isinstance(operation, ops.Add)
            is_ours = adds_to_stream or isinstance(as_columns(x).region, Buffer)
            made = {later.output for later in self.waiting}
            read_later = {rows for later in self.waiting[1:] for rows in later.inputs} - made
            if is_ours and not any(overlap(x, self._places[rows]) for rows in read_later):
                return x
        return self._buffer(operation.output.columns)

    def _buffer(self, width: int, element: Type = F32) -> Buffer:
        live = {rows for operation in self.waiting for rows in (*operation.inputs, operation.output)}
        taken = {as_columns(place).region for rows, place in self._places.items() if rows in live}
        buffers = self._frame.buffers
        free = (each for each in buffers if (each.width, each.element) == (width, element) and each not in taken)
        if (buffer := next(free, None)) is None:
            buffers.append(buffer := Buffer(width, element))
        return buffer


def router_of(operation: ops.Experts, experts: int, vectors: Mapping[str, Floats]) -> Router:
    bias, gains = (vectors[name] if name else None for name in (operation.selection_bias, operation.gains))
    return Router(experts, **asdict(operation.routing), bias=bias, gains=gains)
