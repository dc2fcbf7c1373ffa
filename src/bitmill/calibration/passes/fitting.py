"""Quantizes a model block by block, each against what the quantized blocks before it produce.

The calibration text passes through two models side by side: the float one, whose hidden states are `exact`, and
the one quantized so far, whose hidden states are `rounded`. Before a matrix is rounded, it is moved towards the
least-squares fit from the `rounded` inputs to the `exact` outputs. So each block takes back what it can of the
errors so far. The matrix that writes to the residual stream also takes on the error that is already there.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from bitmill.calibration.data.windows import Sequences
from bitmill.calibration.effort import Effort
from bitmill.calibration.float_model.experts import Expert, Share
from bitmill.calibration.float_model.interpreter import Interpreter, Values, embedded, matrix_inputs
from bitmill.calibration.float_model.matrices import FloatMatrix, Key, Tensors, by_activity, importance
from bitmill.calibration.float_model.structure import ResidualBlock
from bitmill.calibration.grids.hadamard import NO_HADAMARD
from bitmill.calibration.grids.hessian import Hessian
from bitmill.calibration.grids.rounding import Grid
from bitmill.calibration.passes.budget import rounded_to_nearest
from bitmill.calibration.passes.inputs import MatrixInputs
from bitmill.calibration.passes.rotation import Rotated
from bitmill.calibration.resume import ResumeCheckpoint
from bitmill.checkpoints import recipe
from bitmill.checkpoints.stored.folder import Shard
from bitmill.graph.operations import Experts, MatMul, Operation
from bitmill.graph.tensors import Tensor
from bitmill.ops import linear
from bitmill.quant.floats import Floats
from bitmill.quant.quantized import Quantized

Fitted = dict[Key, Tensor]
Grids = Mapping[Key, Grid]


def fit(
    model: Rotated,
    text: Sequences,
    grids: Grids,
    table: Hessian,
    effort: Effort,
    resume: ResumeCheckpoint,
    advance: Callable[[], None],
) -> Iterator[Shard]:
    """Yields the embedding, each layer and the output stage, as they are finished.

    `table` is the embedding's Hessian. `advance` is called after each layer.
    """
    structure = model.structure
    outside = model.outside()

    def fit_embedding(states: _HiddenStates) -> Shard:
        floats = model.embedding()
        embedding = grids[Key("embedding")].round(floats, table)
        states.exact, states.rounded = (embedded(model, each[text.ids], text) for each in (floats, embedding.floats))
        return {"embedding": embedding.codes}

    def fit_layer(layer: int, states: _HiddenStates) -> Shard:
        tensors = model.layer(layer)
        fitted = Fitted()
        for block in structure.layers[layer]:
            interpreter = Interpreter(model, outside | tensors, text)
            fitted |= _BlockFit(model, block, interpreter, grids, effort).advance(states, tensors)
        return _gathered(model, tensors, fitted)

    def fit_end(states: _HiddenStates) -> Shard:
        interpreter = Interpreter(model, outside, text)
        fitted = _BlockFit(model, structure.end, interpreter, grids, effort).advance(states, outside)
        if Key("head") in grids:
            x = structure.end.output
            inputs = MatrixInputs(states.exact[x], states.rounded[x], np.ones(len(text.ids), np.float32), NO_HADAMARD)
            fitted[Key("head")] = inputs.rounded(model.head(), grids[Key("head")])
        return _gathered(model, outside, fitted)

    layers = [partial(fit_layer, layer) for layer in range(len(structure.layers))]
    steps: list[Callable[[_HiddenStates], Shard]] = [fit_embedding, *layers, fit_end]
    for index, (_, shard) in enumerate(resume.walk("fitting", lambda: _HiddenStates({}, {}), steps)):
        if 0 < index <= len(layers):
            advance()
        yield shard


@dataclass
class _HiddenStates:
    exact: Values
    rounded: Values


class _BlockFit:
    def __init__(
        self, model: Rotated, block: ResidualBlock, interpreter: Interpreter, grids: Grids, effort: Effort
    ) -> None:
        self._model = model
        self._block = block
        self._interpreter = interpreter
        self._grids = grids
        self._effort = effort
        self._fitted = Fitted()

    def advance(self, states: _HiddenStates, tensors: Tensors) -> Fitted:
        """Fits the block's matrices, and takes both models' states past it, by the float model's routing.

        The neurons in `tensors` may be reordered.
        """
        block = self._block
        interpreter = self._interpreter
        summands = block.last_sum.inputs if block.last_sum else ()
        exact = interpreter.run(block, states.exact, kept=matrix_inputs(block) | {*summands})
        output_importance, inner_importance = self._importance_of_tokens(exact)
        if self._model.must_fold:
            self._reorder_neurons(exact, output_importance, tensors)

        rounded = states.rounded
        previous_x = None
        for unit in interpreter.units(block, rounded):  # A unit is one operation, or matrices that share an input.
            first = unit[0]
            if not isinstance(first, Experts | MatMul):
                rounded[first.output] = interpreter.compute(first, rounded)
                continue
            x = first.inputs[0]
            residual_error = self._residual_error(unit, exact, rounded)
            writes_residual = residual_error is not None and isinstance(first, MatMul)
            if block.serves_other_tokens(first):  # A token's keys and values do, whatever its own size.
                emphasis = np.ones_like(output_importance)
            else:
                emphasis = output_importance if writes_residual else inner_importance
            if writes_residual or previous_x is not x:  # Experts reuse the statistics of their router's inputs.
                hadamard = self._model.hadamard_of(x, exact[x].shape[1])
                correction = residual_error if writes_residual else None
                inputs = MatrixInputs(exact[x], rounded[x], emphasis, hadamard, correction)
                previous_x = x
            if isinstance(first, Experts):
                rounded[first.output] = self._experts(
                    first, inputs, exact[x], rounded[x], residual_error, output_importance
                )
            for operation in unit:
                if isinstance(operation, MatMul):
                    matrix = FloatMatrix.of(interpreter.own, operation.weights)
                    rounded[operation.output] = self._dense(matrix, inputs, rounded[x])
        states.exact = {rows: floats for rows, floats in exact.items() if rows in block.needed_later}
        return self._fitted

    def _importance_of_tokens(self, exact: Values) -> tuple[Floats, Floats]:
        """Returns the weight of each token's squared error: at the block's output, and before its activation."""
        at_output = importance(exact[self._block.output])
        at_output /= at_output.mean()
        if not (add := self._block.last_sum):
            return at_output, np.ones_like(at_output)
        # An error before the activation grows with the token's whole change. In full, that would favour too few.
        inside = np.sqrt(at_output / importance(exact[add.inputs[1]]))
        return at_output, inside / inside.mean()

    def _residual_error(self, unit: Sequence[Operation], exact: Values, rounded: Values) -> Floats | None:
        """Returns what this unit must add to cancel the residual stream's error, if it is the last to write there."""
        add = self._block.last_sum
        if not add or self._model.structure.last_writer(self._block) not in unit:
            return None
        residual = add.inputs[0]
        return (exact[residual] - rounded[residual]) / np.float32(add.scale)

    def _reorder_neurons(self, exact: Values, output_importance: Floats, tensors: Tensors) -> None:
        """Sorts each MLP's neurons by activity, as GPTQ's act-order does, at no cost at run time."""
        for down in self._block.operations:
            if isinstance(down, MatMul) and (names := self._model.structure.neurons_of(down)):
                (inner,) = down.inputs
                order = by_activity(exact[inner], output_importance)
                exact[inner] = exact[inner].take(order, axis=1)
                by_neuron = tensors.keys() & {*names, *(f"{name}_bias" for name in names)}
                changed = {name: tensors[name][order] for name in by_neuron}
                changed[down.weights] = tensors[down.weights].take(order, axis=1)
                self._interpreter.change(changed)
                tensors |= changed

    def _dense(self, matrix: FloatMatrix, inputs: MatrixInputs, x: Floats) -> Floats:
        """Fits one matrix, and returns its product with x. Small ones, such as routers, stay in floats."""
        key = matrix.key
        if key in self._grids:
            self._fitted[key] = codes = inputs.rounded(matrix.weights, self._grids[key])
            return _product(codes, matrix.bias, x)
        is_rounded_later = recipe.min_bits(self._model.graph.roles[key.name]) is not None
        if is_rounded_later:  # To nearest, at a width that loses little.
            return matrix(x)
        self._fitted[key] = halves = inputs.fitted(matrix.weights).astype(np.float16)
        return replace(matrix, weights=halves.astype(np.float32))(x)

    def _experts(
        self,
        operation: Experts,
        shared: MatrixInputs,
        exact: Floats,
        x: Floats,
        residual_error: Floats | None,
        output_importance: Floats,
    ) -> Floats:
        """Fits each expert on the tokens that chose it, and returns the mixture's output."""
        mixture = self._interpreter.mixtures[operation]
        all_gains = np.full(len(x), np.finfo(np.float32).tiny)
        for share in mixture.shares:
            all_gains[share.rows] += share.gains**2

        def fit_expert(expert: Expert, share: Share, exact_inner: Floats) -> tuple[Fitted, Floats]:
            fitted = Fitted()

            def output(matrix: FloatMatrix, inputs: MatrixInputs, x: Floats) -> Floats:
                fitted[matrix.key] = codes = inputs.rounded(matrix.weights, self._grids[matrix.key])
                return _product(codes, matrix.bias, x)

            rows = share.rows
            own_x = x[rows]
            emphasis = share.emphasis * output_importance[rows]
            emphasis /= emphasis.mean()
            inputs = shared
            if self._effort.has_own_hessians:
                inputs = MatrixInputs(
                    exact[rows], own_x, np.sqrt(emphasis), shared.hessian.hadamard_transform, prior=shared
                )
            inner = expert.activated(np.hstack([output(matrix, inputs, own_x) for matrix in expert.first]))
            # Each expert takes a part of the residual error: the least-norm parts that add up to it.
            own_part = None
            if residual_error is not None:
                own_part = residual_error.take(rows, axis=0)
                own_part *= (share.gains / all_gains[rows])[:, None]
            inputs = MatrixInputs(exact_inner, inner, emphasis, self._model.hadamard_of_width(inner.shape[1]), own_part)
            change = output(expert.last, inputs, inner)
            change *= share.gains[:, None]
            return fitted, change

        y = np.zeros_like(x)
        results = mixture.map(fit_expert, self._interpreter.inners[operation])
        for share, (fitted, change) in zip(mixture.shares, results, strict=True):
            y[share.rows] += change
            self._fitted |= fitted
        return y


def _product(codes: Quantized, bias: Floats | None, x: Floats) -> Floats:
    """Multiplies as the quantized model will, but in floats at 8 bits.

    There, rounded activations would be half of the error, and later fits would chase that noise.
    """
    return linear.Linear(codes, bias, kernel="float" if codes.bits == 8 else "auto")(x)


def _gathered(model: Rotated, tensors: Tensors, fitted: Fitted) -> Shard:
    """Lists experts' matrices together. Tensors that were not fitted are rounded to nearest."""
    listed: dict[str, list[Tensor]] = {}
    for key, tensor in fitted.items():
        if key.expert is not None:
            listed.setdefault(key.name, []).append(tensor)
    changed = listed | {key.name: tensor for key, tensor in fitted.items() if key.expert is None}
    return {
        name: rounded_to_nearest(model.graph.roles.get(name), floats)
        for name, floats in tensors.items()
        if name not in changed
    } | changed
