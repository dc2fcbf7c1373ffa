"""Quantizes a model block by block, each against what the quantized blocks before it produce.

Two streams of hidden states advance together: the float model's, and the quantized one's. Before a
matrix is rounded, it is moved towards the weights that turn the quantized stream's inputs into the
float stream's outputs. So each block takes back what it can of the errors so far.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from bitmill.calibration.budget import rounded_to_nearest
from bitmill.calibration.encodings import Grid
from bitmill.calibration.experts import Expert, Mixture, Share
from bitmill.calibration.interpreter import Interpreter, Values, embedded, matrix_inputs
from bitmill.calibration.journal import Journal
from bitmill.calibration.matrices import Key, Matrix, Tensors, by_activity, importance
from bitmill.calibration.rotation import Rotated
from bitmill.calibration.rounding import Hessian
from bitmill.calibration.structure import Block, Structure
from bitmill.calibration.windows import Sequences
from bitmill.checkpoints import recipe
from bitmill.checkpoints.stored import Shard
from bitmill.formats.lazy import Tensor
from bitmill.graph.operations import Experts, Linear
from bitmill.quant.floats import Floats

# How far to move a matrix towards its fit, which is partly fitted to chance.
_TRUST = 0.7

Fitted = dict[Key, Tensor]
Encodings = Mapping[Key, Grid]


def fit(
    model: Rotated, text: Sequences, encodings: Encodings, table: Hessian, journal: Journal, advance: Callable[[], None]
) -> Iterator[Shard]:
    """`table` is the embedding's Hessian. Calls `advance` after each layer."""
    structure = model.structure
    outside = model.outside()

    def fit_embedding(streams: _Streams) -> Shard:
        floats = model.embedding()
        embedding = table.round(floats, encodings[Key("embedding")])
        streams.exact, streams.rounded = (embedded(model, each[text.ids], text) for each in (floats, embedding.floats))
        return {"embedding": embedding.codes}

    def fit_layer(layer: int, streams: _Streams) -> Shard:
        own = model.layer(layer)
        fitted = Fitted()
        for block in structure.layers[layer]:
            interpreter = Interpreter(model, outside | own, text)
            fitted |= _BlockFit(structure, block, interpreter, encodings).advance(streams, own)
        return _gathered(own, fitted)

    def fit_end(streams: _Streams) -> Shard:
        interpreter = Interpreter(model, outside, text)
        fitted = _BlockFit(structure, structure.end, interpreter, encodings).advance(streams, outside)
        if Key("head") in encodings:
            x = structure.end.output
            inputs = _Inputs(streams.exact[x], streams.rounded[x], np.ones(len(text.ids), np.float32))
            fitted[Key("head")] = inputs.hessian.round(inputs.fitted(model.head()), encodings[Key("head")]).codes
        return _gathered(outside, fitted)

    layers = [partial(fit_layer, layer) for layer in range(len(structure.layers))]
    steps: list[Callable[[_Streams], Shard]] = [fit_embedding, *layers, fit_end]
    for index, (_, shard) in enumerate(journal.walk("fitting", lambda: _Streams({}, {}), steps)):
        if 0 < index <= len(layers):
            advance()
        yield shard


@dataclass
class _Streams:
    exact: Values
    rounded: Values


class _Inputs:
    """What a matrix gets in the two streams."""

    def __init__(self, exact: Floats, rounded: Floats, emphasis: Floats) -> None:
        self.hessian = Hessian.of(rounded, emphasis)
        self._weighted = rounded * emphasis[:, None]
        self._errors = (exact - rounded).T @ self._weighted

    def fitted(self, weights: Floats, owed: Floats | None = None) -> Floats:
        """`owed` is what the outputs should give besides the float stream's."""
        products = weights @ self._errors
        if owed is not None:
            products += owed.T @ self._weighted
        return weights + np.float32(_TRUST) * self.hessian.solve(products)


class _BlockFit:
    def __init__(self, structure: Structure, block: Block, interpreter: Interpreter, encodings: Encodings) -> None:
        self._structure = structure
        self._block = block
        self._interpreter = interpreter
        self._encodings = encodings
        self._fitted = Fitted()

    def advance(self, streams: _Streams, own: Tensors) -> Fitted:
        """Takes both streams past the block, by the float model's routing. The neurons in `own` may be reordered."""
        block = self._block
        interpreter = self._interpreter
        add = block.last_sum
        exact = interpreter.run(block, streams.exact, kept=matrix_inputs(block) | {*(add.inputs[:1] if add else ())})
        matters = importance(exact[block.output])
        matters /= matters.mean()
        self._reorder_neurons(exact, matters, own)
        values = streams.rounded
        for unit in interpreter.units(block, values):
            first = unit[0]
            owed = None
            if add and self._structure.last_writer(block) in unit:
                owed = (exact[add.inputs[0]] - values[add.inputs[0]]) / np.float32(add.scale)
            if isinstance(first, Experts):
                x = first.inputs[0]
                mixture = interpreter.mixtures[first]
                values[first.output] = self._experts(
                    mixture, exact[x], values[x], interpreter.inners[first], owed, matters
                )
            elif isinstance(first, Linear):
                x = first.inputs[0]
                # A token's keys and values serve other tokens, whatever its own size.
                is_even = block.serves_other_tokens(first) or not add
                inputs = _Inputs(exact[x], values[x], np.ones_like(matters) if is_even else matters)
                for each in (each for each in unit if isinstance(each, Linear)):
                    values[each.output] = self._dense(Matrix.of(interpreter.own, each.weights), inputs, owed)(values[x])
            else:
                values[first.output] = interpreter.compute(first, values)
        streams.exact = {rows: floats for rows, floats in exact.items() if rows in block.needed_later}
        return self._fitted

    def _reorder_neurons(self, exact: Values, matters: Floats, own: Tensors) -> None:
        for down in self._block.operations:
            if isinstance(down, Linear) and (names := self._structure.neurons_of(down)):
                (inner,) = down.inputs
                order = by_activity(exact[inner], matters)
                exact[inner] = exact[inner].take(order, axis=1)
                changed = {
                    name: own[name][order] for name in own.keys() & {*names, *(f"{each}_bias" for each in names)}
                }
                self._interpreter.change(changed := changed | {down.weights: own[down.weights].take(order, axis=1)})
                own |= changed

    def _dense(self, matrix: Matrix, inputs: _Inputs, owed: Floats | None) -> Matrix:
        """Small ones, such as routers, stay in floats."""
        key = matrix.key
        if key in self._encodings:
            rounded = inputs.hessian.round(inputs.fitted(matrix.weights, owed), self._encodings[key])
            self._fitted[key] = rounded.codes
            return replace(matrix, weights=rounded.floats)
        if recipe.fewest_bits(key.name) is not None:  # It is rounded to nearest, at a width that loses little.
            return matrix
        self._fitted[key] = halves = inputs.fitted(matrix.weights).astype(np.float16)
        return replace(matrix, weights=halves.astype(np.float32))

    def _experts(
        self, mixture: Mixture, exact: Floats, x: Floats, inners: list[Floats], owed: Floats | None, matters: Floats
    ) -> Floats:
        all_gains = np.full(len(x), np.finfo(np.float32).tiny)
        for share in mixture.shares:
            all_gains[share.rows] += share.gains**2

        def fit_expert(expert: Expert, share: Share, exact_inner: Floats) -> tuple[Fitted, Floats]:
            rows = share.rows
            emphasis = share.emphasis * matters[rows]
            emphasis /= emphasis.mean()
            order = by_activity(exact_inner, emphasis)
            expert = expert.in_order(order)
            inputs = _Inputs(exact[rows], x[rows], emphasis)
            first = {
                m.key: inputs.hessian.round(inputs.fitted(m.weights), self._encodings[m.key]) for m in expert.first
            }
            inner = expert.changed({key: rounded.floats for key, rounded in first.items()}).inner(x[rows])
            inputs = _Inputs(exact_inner.take(order, axis=1), inner, emphasis)
            # The least that adds up to what is owed.
            own_part = None if owed is None else owed[rows] * (share.gains / all_gains[rows])[:, None]
            last = inputs.hessian.round(inputs.fitted(expert.last.weights, own_part), self._encodings[expert.last.key])

            fitted: Fitted = {key: rounded.codes for key, rounded in (first | {expert.last.key: last}).items()}
            fitted |= {Key(f"{m.key.name}_bias", m.key.expert): m.bias for m in expert.first if m.bias is not None}
            return fitted, replace(expert.last, weights=last.floats)(inner) * share.gains[:, None]

        y = np.zeros_like(x)
        for share, (fitted, change) in zip(mixture.shares, mixture.map(fit_expert, inners), strict=True):
            y[share.rows] += change
            self._fitted |= fitted
        return y


def _gathered(own: Tensors, fitted: Fitted) -> Shard:
    """Experts' matrices become a list, and their biases one array."""
    listed: dict[str, list[Tensor]] = {}
    for key, tensor in fitted.items():
        if key.expert is not None:
            listed.setdefault(key.name, []).append(tensor)
    stacked = {name: np.array(each) if name.endswith("_bias") else each for name, each in listed.items()}
    changed = stacked | {key.name: tensor for key, tensor in fitted.items() if key.expert is None}
    return {name: rounded_to_nearest(name, floats) for name, floats in own.items() if name not in changed} | changed
