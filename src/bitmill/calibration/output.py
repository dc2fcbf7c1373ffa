"""The end of a survey: what probes do to the logits, and the harms of the embedding and the head."""

import numpy as np

from bitmill.calibration.blocks import Key, Matrix, normed
from bitmill.calibration.budget import TRIAL, Harms, relative_losses
from bitmill.calibration.rotation import Rotated
from bitmill.calibration.rounding import Hessian, plain
from bitmill.calibration.scores import divergences
from bitmill.quant.floats import Floats


class Output:
    """From the last hidden states to logits."""

    def __init__(self, model: Rotated, hidden: Floats, probed: int) -> None:
        self._model, tensors = model, model.output()
        self._before = tensors.get("before_head")
        self._head = Matrix(
            Key("head"), tensors["head"] if self._before is None else model.embedding(), tensors.get("head_bias")
        )
        self._x, self._probed = self._inputs(hidden), probed
        self._logits = self._head(self._x[:probed])

    def divergence(self, hidden: Floats) -> float:
        return float(divergences(self._logits, self._head(self._inputs(hidden))).mean())

    def tables(self, lookup_harm: float) -> tuple[Hessian, Harms]:
        """The embedding's Hessian, and the harms of the embedding and the head, which may be one matrix."""
        weights, evenly = self._head.weights, plain(self._x.shape[1])
        wrong = self._x[: self._probed] @ (evenly.round(weights, TRIAL).floats - weights).T
        head_harm = float(divergences(self._logits, self._logits + wrong).mean())
        moments = self._x.T @ self._x
        moments *= head_harm / (moments.diagonal().mean() or 1)
        if self._before is not None:
            moments.flat[:: len(moments) + 1] += lookup_harm
        head = Hessian(moments, len(self._x))
        head_harms = [float(head.variances.mean()) * r for r in relative_losses(weights, head)]
        if self._before is not None:
            return head, {Key("embedding"): head_harms}
        lookup_harms = [lookup_harm * r for r in relative_losses(self._model.embedding(), evenly)]
        return evenly, {Key("embedding"): lookup_harms, Key("head"): head_harms}

    def _inputs(self, hidden: Floats) -> Floats:
        x = normed(hidden, self._model.config) * np.float32(self._model.config.logit_scale)
        return x if self._before is None else x @ self._before.T
