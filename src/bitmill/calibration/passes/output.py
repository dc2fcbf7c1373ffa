"""What probes do to a model's output, and the KL costs of rounding the embedding and the head."""

from collections.abc import Sequence

import numpy as np

from bitmill.calibration.data.windows import Sequences
from bitmill.calibration.float_model.interpreter import Interpreter, Values
from bitmill.calibration.float_model.matrices import FloatMatrix, Key, importance
from bitmill.calibration.grids.hessian import Hessian, Moments, uniform
from bitmill.calibration.grids.rounding import Grid
from bitmill.calibration.passes.budget import TRIAL, KlCosts, relative_losses
from bitmill.calibration.passes.rotation import Rotated
from bitmill.engine.evaluation.divergence import kl_divergences
from bitmill.quant.floats import Floats


class FloatOutput:
    """The float model's last stage, from the last layer's values to logits.

    For a model that embeds, a relative squared error stands in for KL.
    """

    def __init__(self, model: Rotated, text: Sequences, values: Values, probed: int) -> None:
        self._model = model
        self._interpreter = Interpreter(model, outside := model.outside(), text)
        self._head = FloatMatrix(Key("head"), model.head(), outside.get("head_bias")) if model.graph.predicts else None
        self._x = self._inputs(values)
        self._scored = np.flatnonzero(text.is_scored[:probed])
        self._products = self._head(self._x[self._scored]) if self._head else self._x[self._scored]

    def divergence(self, values: Values) -> float:
        x = self._inputs(values)[self._scored]
        if self._head:
            return self._kl(self._head(x))
        return float(np.square(x - self._products).sum(axis=1).mean() / (1 / importance(self._products)).mean())

    def tables(self, lookup_cost: float, grids: Sequence[Grid]) -> tuple[Hessian, KlCosts]:
        """The embedding's Hessian, and the costs of the embedding and the head, which may be one matrix."""
        evenly = uniform(self._model.graph.hidden_size)
        costs = KlCosts()
        if self._head:
            weights = self._head.weights
            head_cost = self._kl(
                self._products + self._x[self._scored] @ (TRIAL.round(weights, evenly).floats - weights).T
            )
            moments = self._x.T @ self._x
            moments *= head_cost / (moments.diagonal().mean() or 1)
            if self._model.graph.is_tied:
                moments.flat[:: len(moments) + 1] += lookup_cost
            head = Hessian(Moments(moments, len(self._x)))
            costs[Key("head")] = [float(head.variances.mean()) * r for r in relative_losses(weights, head, grids)]
            if self._model.graph.is_tied:
                return head, {Key("embedding"): costs[Key("head")]}
        costs[Key("embedding")] = [lookup_cost * r for r in relative_losses(self._model.embedding(), evenly, grids)]
        return evenly, costs

    def _inputs(self, values: Values) -> Floats:
        end = self._model.structure.end
        return self._interpreter.run(end, values)[end.output]

    def _kl(self, products: Floats) -> float:
        return float(kl_divergences(self._logits(self._products), self._logits(products)).mean())

    def _logits(self, products: Floats) -> Floats:
        for operation in self._model.structure.after_head:
            products = self._interpreter.compute(operation, {operation.inputs[0]: products})
        return products
