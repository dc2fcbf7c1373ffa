"""What probes do to the logits, and the KL costs of rounding the embedding and the head."""

import numpy as np

from bitmill.calibration.blocks import Key, Matrix, normed
from bitmill.calibration.budget import TRIAL, KlCosts, relative_losses
from bitmill.calibration.rotation import Rotated
from bitmill.calibration.rounding import Hessian, uniform
from bitmill.calibration.scores import divergences
from bitmill.quant.floats import Floats


class Output:
    """From the last hidden states to logits."""

    def __init__(self, model: Rotated, hidden: Floats, probed: int) -> None:
        self._model = model
        tensors = model.output()
        self._before = tensors.get("before_head")
        self._head = Matrix(
            Key("head"), tensors["head"] if self._before is None else model.embedding(), tensors.get("head_bias")
        )
        self._x = self._inputs(hidden)
        self._probed = probed
        self._logits = self._head(self._x[:probed])

    def divergence(self, hidden: Floats) -> float:
        return float(divergences(self._logits, self._head(self._inputs(hidden))).mean())

    def tables(self, lookup_cost: float) -> tuple[Hessian, KlCosts]:
        """The embedding's Hessian, and the costs of the embedding and the head, which may be one matrix."""
        weights = self._head.weights
        evenly = uniform(self._x.shape[1])
        wrong = self._x[: self._probed] @ (evenly.round(weights, TRIAL).floats - weights).T
        head_cost = float(divergences(self._logits, self._logits + wrong).mean())
        moments = self._x.T @ self._x
        moments *= head_cost / (moments.diagonal().mean() or 1)
        if self._before is not None:
            moments.flat[:: len(moments) + 1] += lookup_cost
        head = Hessian(moments, len(self._x))
        head_costs = [float(head.variances.mean()) * r for r in relative_losses(weights, head)]
        if self._before is not None:
            return head, {Key("embedding"): head_costs}
        lookup_costs = [lookup_cost * r for r in relative_losses(self._model.embedding(), evenly)]
        return evenly, {Key("embedding"): lookup_costs, Key("head"): head_costs}

    def _inputs(self, hidden: Floats) -> Floats:
        x = normed(hidden, self._model.last_norm) * np.float32(self._model.last_norm.scale)
        return x if self._before is None else x @ self._before.T
