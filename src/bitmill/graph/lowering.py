"""From a graph to plans: where the rows lie that pass between stages, and what each sequence must keep."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from bitmill.graph import operations as ops
from bitmill.graph.fusion import fuse
from bitmill.graph.operations import Operation, Rows
from bitmill.graph.recording import Graph
from bitmill.graph.steps import Frame, lower
from bitmill.graph.weights import Weights
from bitmill.kernels.recurrent import convolution
from bitmill.kernels.tokens import Token
from bitmill.runtime.places import Argument, Place, split
from bitmill.runtime.plan import Plan
from bitmill.runtime.step import Step
from bitmill.simd.types import I64


class LayerMemory(NamedTuple):
    """A column of the page tables."""

    page_bytes: int
    window: int | None  # How far back the layer looks. None is all the way.


class Lowering:
    """Makes plans from a graph. They are called with a batch's `tokens` and `given`, and then their own arguments.

    `given` is what Python finds for each row: the cosines and sines of each RoPE, the rows of tables, and any
    carried rows.
    """

    def __init__(
        self,
        graph: Graph,
        kv_bits: int = 16,
        operations: Sequence[Operation] | None = None,
        target: "Lowering | None" = None,
    ) -> None:
        """With `operations`, sequences keep only what those need. A drafter's graph may read its `target`'s pages."""
        self._target = target
        self.borrows_pages = any(isinstance(each.source, ops.TargetLayer) for each in graph.all_of(ops.Attention))
        operations = graph.operations if operations is None else operations
        self.graph = graph
        self.ropes = list(dict.fromkeys(each.rope for each in operations if isinstance(each, ops.ApplyRope)))
        self.look_ups = [each for each in operations if isinstance(each, ops.LookUp)]
        self.takes_hidden_states = [each for each in operations if isinstance(each, ops.InputHiddenStates)]
        from_python = [*self.look_ups, *self.takes_hidden_states]
        widths = [*(rope.dimensions for rope in self.ropes), *(each.output.columns for each in from_python)]
        self._given = Argument(sum(widths))
        self._streams = graph.streams
        passed_on = graph.passed_on
        self.hidden = Argument(sum(rows.columns for rows in passed_on))
        self.output = Argument(graph.output.columns)
        self._passed_on = dict(zip(passed_on, split(self.hidden, [rows.columns for rows in passed_on]), strict=True))
        self._frame = Frame(
            graph,
            kv_bits,
            tokens=Argument(len(Token.fields), I64),
            given=dict(zip([*self.ropes, *from_python], split(self._given, widths), strict=True)),
            stream=self._passed_on[passed_on[0]],
        )
        self.state_bytes = 0
        self._paged: dict[Hashable, LayerMemory] = {}
        for operation in operations:
            self._give_memory(operation)
        self.layers = list(self._paged.values())

    def plan(self, steps: Sequence[Step], *arguments: Argument, scratch_budget: int = 0, uncut: bool = False) -> Plan:
        arguments = (self._frame.tokens, self._given, *arguments)
        return Plan(fuse(steps), *arguments, uncut=uncut or not self.graph.is_causal, scratch_budget=scratch_budget)

    def output_plan(self, steps: Sequence[Step], *arguments: Argument) -> Plan:
        """Returns the plan from `hidden` to `output`, which needs no tokens."""
        return Plan(fuse(steps), self.hidden, self.output, *arguments)

    def column_of(self, layer: int) -> int:
        """Returns where the page tables have a layer's keys and values."""
        return self._frame.columns[self.graph.attention_of(layer)]

    def stage(self, operations: Sequence[Operation], weights: Weights) -> list[Step]:
        """What passes between stages is in `hidden`, and the last stage writes `output`."""
        places = self.between_stages
        places |= {each.output: self.output for each in self.graph.stages[-1][-1:]}
        if head := self.graph.head:  # Whatever follows it works in place.
            places[head.output] = self.output
        return self.steps(operations, weights, places)

    def steps(self, operations: Sequence[Operation], weights: Weights, places: Mapping[Rows, Place]) -> list[Step]:
        """`places` has the rows that come from outside these operations, and those that are wanted of them."""
        return [step for _, steps in lower(self._frame, operations, weights, places) for step in steps]

    def until_cached(self, layer: Sequence[Operation], weights: Weights) -> list[Step] | None:
        """The steps that only put a layer's keys and values in the cache, if the whole layer may run after them."""
        last = max(index for index, operation in enumerate(layer) if remembers(operation))
        if any(isinstance(each, ops.Recurrent | ops.Add) for each in layer[: last + 1]):
            return None
        places = self.between_stages
        steps: list[Step] = []
        for operation, own in lower(self._frame, layer, weights, places):
            steps += own
            if operation is layer[last]:
                break
        return steps[:-1]  # The last attends.

    @property
    def between_stages(self) -> dict[Rows, Place]:
        return {**dict.fromkeys(self._streams, self._frame.stream), **self._passed_on}

    def _give_memory(self, operation: Operation) -> None:
        frame = self._frame
        match operation:
            case ops.Attention(source=ops.Attention() as source):
                frame.columns[operation] = frame.columns[source]
            case ops.Attention(source=ops.TargetLayer(layer)):
                frame.columns[operation] = self._target.column_of(layer) if self._target else 0
                frame.column_count = len(self._target.layers) if self._target else 0
            case ops.Attention(heads=heads):
                window = operation.window if self.graph.is_causal else None
                memory = LayerMemory(heads.kv_heads * heads.layout(frame.kv_bits).nbytes, window)
                # An encoder's layer is done with its keys and values when the next one starts.
                frame.columns[operation] = self._column(operation if self.graph.is_causal else memory, memory)
                if index := operation.index:
                    frame.index_columns[operation] = self._column(
                        (operation, index), LayerMemory(index.page_bytes, None)
                    )
            case ops.Convolve():
                frame.state_offsets[operation] = self.state_bytes
                self.state_bytes += convolution.state_bytes(
                    operation.output.columns, operation.taps, operation.dilation
                )
            case ops.Scan():
                frame.state_offsets[operation] = self.state_bytes
                self.state_bytes += operation.heads.state_bytes

    def _column(self, user: Hashable, memory: LayerMemory) -> int:
        self._paged[user] = memory
        self._frame.column_count = len(self._paged)
        return list(self._paged).index(user)


def remembers(operation: Operation) -> bool:
    """Whether later tokens depend on it."""
    return isinstance(operation, ops.Recurrent) or (isinstance(operation, ops.Attention) and not operation.source)
