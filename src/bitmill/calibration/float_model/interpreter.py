"""Runs a graph's blocks on floats. Matrices go through BLAS, and all else through the decoder's own kernels."""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from itertools import accumulate

import numpy as np

from bitmill.calibration.data.windows import Sequences
from bitmill.calibration.float_model.experts import FloatMixture
from bitmill.calibration.float_model.matrices import FloatMatrix, Key, Tensors
from bitmill.calibration.float_model.structure import ResidualBlock
from bitmill.calibration.passes.rotation import Rotated
from bitmill.engine.batch import ModelCache, ScheduledTokens, batches
from bitmill.engine.look_ups import look_up
from bitmill.graph import operations as ops
from bitmill.graph.lowering import Lowering
from bitmill.graph.operations import Experts, MatMul, Operation, Rows
from bitmill.graph.weights import Weights
from bitmill.quant.floats import Floats
from bitmill.runtime.places import Argument
from bitmill.runtime.plan import Plan

Values = dict[Rows, Floats]  # Each has a row for every token of the text, or for its first so many.


class Interpreter:
    """Runs the operations of one stage in floats. The stage's tensors are `own`."""

    def __init__(self, model: Rotated, own: Tensors, text: Sequences) -> None:
        self.own = own
        self.mixtures: dict[Operation, FloatMixture] = {}  # The first run settles their routing.
        self.inners: dict[Operation, list[Floats]] = {}  # And leaves these, for each of their experts.
        self._model = model
        self.text = text
        self._natives: dict[Operation, Callable[[Values], Floats]] = {}

    def run(
        self, block: ResidualBlock, values: Values, weights: Mapping[Key, Floats] = {}, kept: Collection[Rows] = ()
    ) -> Values:
        """What later blocks need, and what is to be `kept`. `weights` stand in for some of the matrices."""
        values = dict(values)
        for unit in self.units(block, values, kept):
            for operation in unit:
                if operation.output not in values:
                    values[operation.output] = self.compute(operation, values, weights)
        return values

    def change(self, tensors: Tensors) -> None:
        self.own = self.own | tensors
        self._natives.clear()

    def units(self, block: ResidualBlock, values: Values, kept: Collection[Rows] = ()) -> Iterator[list[Operation]]:
        """The block's units in turn. After each, the values that are spent are dropped."""
        done = 0
        for unit in block.units:
            yield unit
            done += len(unit)
            needed = block.needed_later.union(kept, *(each.inputs for each in block.operations[done:]))
            for rows in values.keys() - needed:
                del values[rows]

    def compute(self, operation: Operation, values: Values, weights: Mapping[Key, Floats] = {}) -> Floats:
        match operation:
            case MatMul((x,), weights=name):
                operation.output.width.settle(len(self.own[name]))
                return FloatMatrix.of(self.own, name).changed(weights)(values[x])
            case Experts((x, logits)):
                if operation in self.mixtures:
                    return self.mixtures[operation](values[x], weights)
                self.mixtures[operation] = FloatMixture(operation, self.own, values[logits])
                return self.mixtures[operation](values[x], weights, self.inners.setdefault(operation, []))
            case ops.Slice((x,), first=first):
                return values[x][:, first : first + operation.output.columns].copy()
        if operation not in self._natives:
            self._natives[operation] = self._native(operation)
        return self._natives[operation](values)

    def _native(self, operation: Operation) -> Callable[[Values], Floats]:
        graph = self._model.graph
        tensors = self._model.tables | {name: partial(self.own.__getitem__, name) for name in self.own}
        weights = Weights().load(graph, [operation], tensors, "float")
        if isinstance(operation, ops.LookUp):
            return lambda values: look_up(operation, weights, [([], ids) for ids in self._sequences(values)])

        places = {rows: Argument(rows.columns) for rows in (*operation.inputs, operation.output)}
        lowering = Lowering(graph, operations=[operation])
        steps = lowering.steps([operation], weights, places)
        needs_tokens = isinstance(operation, ops.Attention | ops.Recurrent | ops.ApplyRope | ops.PositionEmbedding)
        plan = lowering.plan(steps, *places.values()) if needs_tokens else Plan(steps, *places.values())
        cache = ModelCache(lowering, weights)

        def run(values: Values) -> Floats:
            inputs = [np.ascontiguousarray(values[rows]) for rows in places if rows is not operation.output]
            y = np.empty((len(inputs[0]), operation.output.columns), np.float32)
            if not needs_tokens:
                plan(len(y), *inputs, y)
                return y
            first = 0
            for batch in batches(cache, (ScheduledTokens(cache.sequence(), ids) for ids in self._sequences(values))):
                plan(batch.rows, batch.tokens, batch.given, *(array[first:] for array in (*inputs, y)))
                first += batch.rows
            return y

        return run

    def _sequences(self, values: Values) -> Iterator[list[int]]:
        """The text's, as far as the values have rows."""
        ids = self.text.ids[: len(next(iter(values.values())))]
        starts = zip(accumulate(self.text.lengths, initial=0), self.text.lengths, strict=False)
        return (ids[first : first + length].tolist() for first, length in starts if first < len(ids))


def embedded(model: Rotated, rows: Floats, text: Sequences) -> Values:
    """What the layers start from, given each token's row of the embedding."""
    embedding = model.graph.embedding
    values = {embedding.output: rows * np.float32(embedding.scale)}
    return Interpreter(model, model.outside(), text).run(model.structure.start, values)


def matrix_inputs(block: ResidualBlock) -> set[Rows]:
    return {each.inputs[0] for each in block.operations if isinstance(each, MatMul | Experts)}
