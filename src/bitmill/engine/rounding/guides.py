"""From a stage's sampled inputs to a guide for each of its matrices.

A block of weights shares one step, so a column that meets large inputs is best made larger before it is rounded.
Whatever makes those inputs is then made smaller by as much, so the model computes what it did. This is AWQ
(arXiv:2306.00978), with a formula in place of its search.
"""

from dataclasses import replace

import numpy as np

from bitmill.engine.rounding.moments import Moments, damped, low_rank_moments
from bitmill.engine.rounding.sampled_inputs import SampledStage, inner_squares
from bitmill.graph import operations as ops
from bitmill.graph.operations import Rows
from bitmill.graph.recording import Graph
from bitmill.graph.uses import Uses
from bitmill.ops.guided import Guide
from bitmill.quant.floats import Floats

_LARGEST_FACTOR = 8
_MORE_DAMPING = 1  # Where the sample says less: for one expert, and for a head that is also the embedding.


class Guides:
    def __init__(self, graph: Graph) -> None:
        self.row_factors: dict[str, Floats] = {}  # For a matrix, its bias, or a norm's weights.
        # For the matrices that write the residual stream: the relative error that they cause there, at equal widths.
        self.costs: dict[str, float] = {}
        self._graph = graph
        self._uses = Uses(graph.operations)
        self._by_matrix: dict[str, Guide] = {}

    def of(self, name: str) -> Guide | None:
        guide = self._by_matrix.get(name)
        return guide and replace(guide, row_factors=self.row_factors.get(name))

    def add(self, stage: SampledStage) -> None:
        # A norm divides an error in the stream by the stream's size.
        in_stream = 1 / (np.square(stage.stream).sum(axis=1) + np.float32(1e-12))
        products = [each for each in stage.operations if isinstance(each, ops.MatMul | ops.Experts)]
        for x in dict.fromkeys(each.inputs[0] for each in products):
            readers = [each for each in products if each.inputs[0] is x]
            is_normed = isinstance(self._uses.makers[x], ops.RmsNorm)
            self._add_readers(readers, stage, low_rank_moments(stage.inputs[x], None if is_normed else in_stream))
        for mixture in (each for each in products if isinstance(each, ops.Experts)):
            *_, up, down = mixture.projections
            squares = inner_squares(mixture, stage, in_stream)
            moments = Moments(damped(squares + np.median(squares), _MORE_DAMPING))  # An expert may have had no token.
            is_scalable = mixture.is_gated and mixture.activation.is_linear_in_up
            self._guide([down], moments, stage.column_squares[down], up if is_scalable else None)

    def _add_readers(self, readers: list[ops.MatMul | ops.Experts], stage: SampledStage, moments: Moments) -> None:
        first = readers[0]
        x = first.inputs[0]
        names = [name for each in readers for name in _first_matrices(each)]
        if first is self._graph.head:
            diagonal = damped(moments.diagonal, _MORE_DAMPING) if self._graph.is_tied else moments.diagonal
            self._guide(names, moments._replace(diagonal=diagonal), np.ones_like(diagonal), None)
            return
        weights = np.concatenate([stage.column_squares[name].reshape(-1, x.columns) for name in names]).sum(axis=0)
        guide = self._guide(names, moments, weights, self._origin(x) if self._uses.readers[x] == readers else None)
        writes_stream = any(isinstance(each, ops.Add) for each in self._uses.readers[first.output])
        if writes_stream and isinstance(first, ops.MatMul) and not isinstance(self._uses.makers[x], ops.RmsNorm):
            steps = float((weights * np.square(guide.column_factors)).mean())
            self.costs[first.weights] = steps * float(guide.importance.sum()) * moments.unit

    def _guide(self, names: list[str], moments: Moments, weights: Floats, origin: str | None) -> Guide:
        """`weights` has each column's sum of squares. `origin` takes the inverse of the columns' factors."""
        factors = _factors(moments.diagonal, weights) if origin else np.ones_like(moments.diagonal)
        if origin:
            self.row_factors |= dict.fromkeys((origin, f"{origin}_bias"), np.reciprocal(factors))
        directions = None if moments.directions is None else moments.directions / factors[:, None]
        guide = Guide((moments.diagonal / np.square(factors)).astype(np.float32), directions, factors)
        self._by_matrix |= dict.fromkeys(names, guide)
        return guide

    def _origin(self, x: Rows) -> str | None:
        """Finds a layer's tensor whose rows scale x's columns, and nothing else. Drafters read the last norm's."""
        match maker := self._uses.makers[x]:
            case ops.RmsNorm(weights=str(name), shares_weights=False) | ops.MatMul(weights=name) if name[0].isdecimal():
                return name
            case ops.Glu((_, up)) if maker.activation.is_linear_in_up and self._uses.maker_of(up):
                return self._origin(up)
        return None


def _first_matrices(operation: ops.MatMul | ops.Experts) -> list[str]:
    return operation.projections[:-1] if isinstance(operation, ops.Experts) else [operation.weights]


def _factors(inputs: Floats, weights: Floats) -> Floats:
    """The error is about sum(inputs / factors**2) * sum(weights * factors**2), which is least at the power 1/4.

    A block's largest weight sets its step, so a little less does better: 3/16. Only square roots are the same on
    every CPU.
    """
    eighth = np.sqrt(np.sqrt(np.sqrt(inputs / damped(weights, 0.01))))
    factors = eighth * np.sqrt(eighth)
    found: Floats = (factors / np.median(factors, axis=-1, keepdims=True)).clip(1 / _LARGEST_FACTOR, _LARGEST_FACTOR)
    return found
