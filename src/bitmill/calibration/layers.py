"""A rotated layer as `Block`s. What lies between their matrices is lowered from the graph, as for the decoder."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import accumulate

import numpy as np

from bitmill.calibration.blocks import Block, Branch, Key, Matrix, apply_step
from bitmill.calibration.rotation import Rotated, Tensors
from bitmill.calibration.structure import Residual
from bitmill.engine.batch import Feed, KvCache, batches
from bitmill.graph.lowering import Lowering
from bitmill.graph.operations import Experts, Rows
from bitmill.graph.recording import Graph
from bitmill.graph.weights import Weights
from bitmill.kernels.rowwise.activation import Activation
from bitmill.kernels.rowwise.elementwise import glu_step
from bitmill.quant.floats import Floats
from bitmill.runtime.places import Argument, Columns, Place, split
from bitmill.runtime.plan import Plan


def blocks_of(model: Rotated, layer: int, own: Tensors, lengths: list[int]) -> list[Block]:
    """Attention takes sequences of these lengths end to end, or the first so many of their tokens."""

    def matrix(name: str, expert: int | None = None) -> Matrix:
        bias = own.get(f"{name}_bias")
        index = ... if expert is None else expert
        return Matrix(Key(name, expert), own[name][index], None if bias is None else bias[index])

    def block(residual: Residual) -> Block:
        readers = [matrix(reader.weights) for reader in residual.readers]
        if not isinstance(residual.writer, Experts):
            mix = _between(model.graph, residual, own, lengths)
            return Block(residual, [Branch(readers, mix, matrix(residual.writer.weights))])
        gate, up, down = residual.writer.projections
        gated = partial(_gated, residual.writer.activation)
        experts = [Branch([matrix(gate, e), matrix(up, e)], gated, matrix(down, e)) for e in range(len(own[gate]))]
        return Block(residual, experts, *readers)

    return [block(residual) for residual in model.layers[layer]]


def run_sequences(plan: Plan, cache: KvCache, sequences: Iterable[list[int]], *arrays: Floats) -> None:
    """Each sequence starts afresh. The arrays have their rows end to end."""
    first = 0
    for batch in batches(cache, (Feed(cache.sequence(), ids) for ids in sequences)):
        plan(batch.rows, batch.tokens, batch.rotations, *(array[first:] for array in arrays))
        first += batch.rows


def _between(graph: Graph, residual: Residual, own: Tensors, lengths: list[int]) -> Callable[[Floats], Floats]:
    widths = [len(own[reader.weights]) for reader in residual.readers]
    for reader, width in zip(residual.readers, widths, strict=True):
        reader.output.width.settle(width)
    (written,) = residual.writer.inputs
    projected = Argument(sum(widths))
    mixed = Argument(written.width.columns or 0)
    places: dict[Rows, Place] = {written: mixed}
    places |= zip((reader.output for reader in residual.readers), split(projected, widths), strict=True)
    weights = Weights().load(graph, residual.between, {name: partial(own.__getitem__, name) for name in own}, "auto")
    lowering = Lowering(graph)
    plan = lowering.plan(lowering.steps(residual.between, weights, places), projected, mixed)
    cache = KvCache(lowering, residual.between)

    def mix(x: Floats) -> Floats:
        y = np.empty((len(x), mixed.width), np.float32)
        starts = zip(accumulate(lengths, initial=0), lengths, strict=False)
        present = (min(length, len(x) - first) for first, length in starts if first < len(x))
        run_sequences(plan, cache, ([0] * length for length in present), x, y)
        return y

    return mix


def _gated(activation: Activation, both: Floats) -> Floats:
    neurons = both.shape[1] // 2
    return apply_step(
        lambda x, y: glu_step(activation, Columns(x, 0, neurons), Columns(x, neurons, neurons), y), both, neurons
    )
