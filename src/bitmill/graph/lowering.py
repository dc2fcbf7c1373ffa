"""From operations to native steps.

Matrices that follow each other on one input become one step, which packs that input once. An operation that works
column by column overwrites an input that nothing reads again, and a buffer is used again once its rows are dead.
"""

from collections.abc import Mapping, Sequence
from itertools import groupby

from bitmill import jit
from bitmill.graph.operations import Add, Attention, Clip, Embed, Experts, Glu, Linear, Operation, RmsNorm, Rotate, Rows
from bitmill.graph.recording import Graph
from bitmill.graph.weights import Weights
from bitmill.kernels.attention import flash, pages, rope
from bitmill.kernels.experts.routing import Router
from bitmill.kernels.matmul import linear
from bitmill.kernels.rowwise import elementwise, embedding, norm
from bitmill.kernels.tokens import Token
from bitmill.runtime.places import Argument, Buffer, Place, Region, as_columns, split
from bitmill.runtime.plan import Plan, Step
from bitmill.simd.types import F32, I32, I64, Type


class Lowering:
    """Its plans are called with a batch's tokens and rotations, and then with their own arguments."""

    def __init__(self, graph: Graph, kv_bits: int = 16) -> None:
        self.graph = graph
        self.kv_bits = kv_bits
        self.attentions = graph.all_of(Attention)  # Each has a column of the page tables.
        self.ropes = list(dict.fromkeys(operation.rope for operation in graph.all_of(Rotate)))
        self.hidden = Argument(graph.hidden_size)
        self.logits = Argument(graph.vocabulary)
        self.tokens = Argument(len(Token.fields), I64)
        head_sizes = [each.head_size for each in self.ropes]
        self._rotations = Argument(sum(head_sizes))
        self.rotations = dict(zip(self.ropes, split(self._rotations, head_sizes), strict=True))
        self.buffers: list[Buffer] = []  # All stages share them.

    def plan(self, steps: Sequence[Step], *arguments: Argument) -> Plan:
        return Plan(steps, self.tokens, self._rotations, *arguments)

    def output_plan(self, steps: Sequence[Step]) -> Plan:
        """From `hidden` to `logits`, which needs no tokens."""
        return Plan(steps, self.hidden, self.logits)

    def stage(self, operations: Sequence[Operation], weights: Weights) -> list[Step]:
        """The residual stream is `hidden`, and the last stage writes `logits`."""
        last = operations[-1]
        places = dict.fromkeys(operations[0].inputs, self.hidden)
        places[last.output] = self.logits if last is self.graph.head else self.hidden
        return self.steps(operations, weights, places)

    def steps(self, operations: Sequence[Operation], weights: Weights, places: Mapping[Rows, Place]) -> list[Step]:
        """`places` has the rows that come from outside these operations, and those that are wanted of them."""
        return _Pass(self, operations, weights, places).lower()

    def until_cached(self, steps: Sequence[Step]) -> Sequence[Step]:
        """Of a layer's steps, those that later tokens depend on: up to the last that writes to the cache."""
        appending = {jit.native(pages.append, self._page_layout(attention)) for attention in self.attentions}
        return steps[: max((index + 1 for index, step in enumerate(steps) if step.function in appending), default=0)]

    def page_bytes(self, attention: Attention) -> int:
        return attention.heads.kv_heads * self._page_layout(attention).nbytes

    def _page_layout(self, attention: Attention) -> pages.PageLayout:
        return pages.PageLayout(attention.heads.size, self.kv_bits)


class _Pass:
    def __init__(
        self, lowering: Lowering, operations: Sequence[Operation], weights: Weights, places: Mapping[Rows, Place]
    ) -> None:
        self._lowering = lowering
        self._waiting = list(operations)
        self._weights = weights
        self._places = dict(places)

    def lower(self) -> list[Step]:
        steps = []
        for _, group in groupby(list(self._waiting), lambda each: each.inputs if isinstance(each, Linear) else each):
            operations = list(group)
            if matrices := [each for each in operations if isinstance(each, Linear)]:
                steps.append(self._linear(matrices))
            else:
                steps += self._lower(operations[0])
            del self._waiting[: len(operations)]
        return steps

    def _linear(self, operations: list[Linear]) -> Step:
        matrices = [self._weights.matrices[operation.weights] for operation in operations]
        widths = [matrix.outputs for matrix in matrices]
        y = self._places.get(operations[0].output) or self._buffer(sum(widths))
        assert y.width == sum(widths)
        self._places |= dict(zip((operation.output for operation in operations), split(y, widths), strict=True))
        return linear.step(matrices, self._places[operations[0].inputs[0]], y)

    def _lower(self, operation: Operation) -> list[Step]:
        lowering = self._lowering
        weights = self._weights
        inputs = [self._places[rows] for rows in operation.inputs]
        y = self._output(operation)
        match operation, inputs:
            case Embed(), []:
                return [embedding.step(weights.matrices[operation.table], operation.scale, lowering.tokens, y)]
            case RmsNorm(), [x]:
                return [norm.step(weights.vectors[operation.weights] * operation.scale, operation.epsilon, x, y)]
            case Add(), [x, change]:
                return [elementwise.add_step(operation.scale, x, change, y)]
            case Clip(), [x]:
                return [elementwise.clip_step(operation.limit, x, y)]
            case Glu(), [gate, up]:
                return [elementwise.glu_step(operation.activation, gate, up, y)]
            case Rotate(), [x]:
                return [rope.step(x, lowering.rotations[operation.rope], y)]
            case Attention(), [q, k, v]:
                return self._attention(operation, q, k, v, y)
            case Experts(), [x, logits]:
                return self._experts(operation, x, logits, y)
        raise NotImplementedError(operation)

    def _attention(self, operation: Attention, q: Place, k: Place, v: Place, y: Place) -> list[Step]:
        tokens = self._lowering.tokens
        attentions = self._lowering.attentions
        paged = (operation.heads, self._lowering.kv_bits, attentions.index(operation), len(attentions))
        sinks = self._weights.vectors[operation.sinks] if operation.sinks else None
        return [
            pages.append_step(*paged, tokens, k, v),
            flash.step(*paged, scale=operation.scale, window=operation.window, sinks=sinks, tokens=tokens, q=q, y=y),
        ]

    def _experts(self, operation: Experts, x: Place, logits: Place, y: Place) -> list[Step]:
        mixture = self._weights.mixtures[operation.stem]
        chosen = self._buffer(operation.k, I32)
        gains = self._buffer(operation.k)
        router = Router(mixture.experts, operation.k, normalize=operation.normalize)
        return [router.step(logits, chosen, gains), mixture.step(x, chosen, gains, y)]

    def _output(self, operation: Operation) -> Place:
        if operation.output not in self._places:
            x = self._places[operation.inputs[0]]
            # Of a caller's arrays, only the residual stream is overwritten.
            is_ours = isinstance(as_columns(x).region, Buffer) or isinstance(operation, Add)
            is_read_later = any(operation.inputs[0] in later.inputs for later in self._waiting[1:])
            in_place = isinstance(operation, RmsNorm | Add | Clip | Rotate) and is_ours and not is_read_later
            self._places[operation.output] = x if in_place else self._buffer(x.width)
        return self._places[operation.output]

    def _buffer(self, width: int, element: Type = F32) -> Buffer:
        live = {rows for operation in self._waiting for rows in (*operation.inputs, operation.output)}
        taken: set[Region] = {as_columns(place).region for rows, place in self._places.items() if rows in live}
        buffers = self._lowering.buffers
        free = (each for each in buffers if (each.width, each.element) == (width, element) and each not in taken)
        if (buffer := next(free, None)) is None:
            buffers.append(buffer := Buffer(width, element))
        return buffer
