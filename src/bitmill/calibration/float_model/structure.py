"""Finds in a model's graph the forms that calibration works on."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby

from bitmill.graph import operations as ops
from bitmill.graph.operations import Experts, MatMul, Operation, Rows
from bitmill.graph.recording import Graph
from bitmill.graph.uses import Uses


@dataclass(frozen=True, eq=False)
class ResidualBlock:
    """The operations from one value of the residual stream to the next, such as a layer's attention."""

    operations: list[Operation]
    needed_later: frozenset[Rows]

    @property
    def output(self) -> Rows:
        return self.operations[-1].output

    @property
    def units(self) -> Iterator[list[Operation]]:
        """Matrices that follow each other on one input go together, and any other operation alone."""
        runs = groupby(self.operations, lambda each: each.inputs if isinstance(each, MatMul) else each)
        return (list(run) for _, run in runs)

    @property
    def last_sum(self) -> ops.Add | None:
        return next((each for each in reversed(self.operations) if isinstance(each, ops.Add)), None)

    def serves_other_tokens(self, operation: Operation) -> bool:
        later = self.operations[self.operations.index(operation) :]
        return any(isinstance(each, ops.Attention | ops.Recurrent) for each in later)


class Structure(Uses):
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        stages = [list(map(_on_its_own, stage)) for stage in graph.stages]
        operations = [operation for stage in stages for operation in stage]
        self._order = {operation: index for index, operation in enumerate(operations)}
        super().__init__(operations)
        self.start = self._block(stages[0])
        self.layers = [list(map(self._block, _cut(stage))) for stage in stages[1:-1]]
        head = stages[-1].index(graph.head) if graph.head else len(stages[-1])
        self.end = self._block(stages[-1][:head])  # Up to any head.
        self.after_head = stages[-1][head + 1 :]

    def writers(self, change: Rows) -> list[MatMul | Experts] | None:
        """The matrices whose outputs add up to these rows, each perhaps times a number. None if it is not so simple."""
        match self.maker_of(change):
            case MatMul() | Experts() as writer:
                return [writer]
            case ops.Weigh(inputs=(x, gains)) if gains.columns == 1:
                return self.writers(x)
            case ops.Add(inputs=(x, other), scale=1):
                first, second = self.writers(x), self.writers(other)
                return first + second if first and second else None
        return None

    def last_writer(self, block: ResidualBlock) -> MatMul | Experts | None:
        """A matrix that can make up for errors in the stream, because it ends the block and is added as it is."""
        add = block.last_sum
        writer = max(self.writers(add.inputs[1]) or [], key=self._order.__getitem__, default=None) if add else None
        return writer if writer and isinstance(self.readers[writer.output][0], ops.Add) else None

    def neurons_of(self, down: MatMul) -> list[str]:
        """If each input of a matrix is a neuron of an MLP, returns the tensors that have a row for each.

        Otherwise none.
        """
        names = []
        maker = self.maker_of(down.inputs[0])
        if isinstance(maker, ops.RmsNorm) and maker.group is None and maker.weights:
            names.append(maker.weights)
            maker = self.maker_of(maker.inputs[0])
        if not isinstance(maker, ops.Glu | ops.Activate):
            return []
        sources = [each for each in map(self.maker_of, maker.inputs) if isinstance(each, MatMul)]
        return names + [each.weights for each in sources] if len(sources) == len(maker.inputs) else []

    def _block(self, operations: list[Operation]) -> ResidualBlock:
        stop = self._order[operations[-1]]
        later = (rows for rows, readers in self.readers.items() if readers and self._order[readers[-1]] > stop)
        return ResidualBlock(operations, frozenset([*later, operations[-1].output]))


def _on_its_own(operation: Operation) -> Operation:
    """Calibration keeps no cache between layers, so attention gets the earlier layer's keys and values again."""
    if isinstance(operation, ops.Attention) and isinstance(operation.source, ops.Attention):
        return replace(operation, inputs=(*operation.inputs, *operation.source.inputs[1:]), source=None)
    return operation


def _cut(layer: list[Operation]) -> Iterator[list[Operation]]:
    """Cuts a block after each sum past which nothing else of the block is read, while matrices are still to come."""
    first = 0
    for stop, operation in enumerate(layer, 1):
        rest = layer[stop:]
        spent = {rows for each in layer[first:stop] for rows in (*each.inputs, each.output)} - {operation.output}
        is_closed = isinstance(operation, ops.Add) and not any(spent.intersection(each.inputs) for each in rest)
        if not rest or (is_closed and any(isinstance(each, MatMul) for each in rest)):
            yield layer[first:stop]
            first = stop
