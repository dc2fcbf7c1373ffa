"""What a matrix gets in the float model and in the quantized one, and the fit from one to the other."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bitmill.calibration.hessian import Hessian, Moments
from bitmill.calibration.rounding import Grid, round_to
from bitmill.calibration.turns import Turn
from bitmill.quant.floats import Floats
from bitmill.quant.quantized import Quantized

# How far to move a matrix towards its fit, which is partly fitted to chance.
_TRUST = np.float32(0.7)


@dataclass(frozen=True)
class Inputs:
    moments: Moments  # Of the rounded inputs.
    errors: Floats  # Their errors times themselves.
    turn: Turn
    owed: Floats | None = None  # What the outputs should give besides the float model's, times the rounded inputs.

    @staticmethod
    def of(exact: Floats, rounded: Floats, emphasis: Floats, turn: Turn, owed: Floats | None = None) -> "Inputs":
        weighted = rounded * emphasis[:, None]
        products = None if owed is None else owed.T @ weighted
        return Inputs(Moments.of(rounded, emphasis), (exact - rounded).T @ weighted, turn, products)

    def with_prior(self, prior: "Inputs", weight: float) -> "Inputs":
        """As if `weight` times as much of that had been seen too."""
        factor = np.float32(weight * self.moments.sums.trace() / (prior.moments.sums.trace() or 1))
        tokens = (1 + weight) ** 2 / (1 / self.moments.tokens + weight**2 / prior.moments.tokens)
        moments = Moments(self.moments.sums + factor * prior.moments.sums, tokens)
        return Inputs(moments, self.errors + factor * prior.errors, self.turn)

    @cached_property
    def hessian(self) -> Hessian:
        return Hessian(self.moments, self.turn)

    @cached_property
    def _correction(self) -> Floats:
        return _TRUST * self.hessian.solve(self.errors)

    def fitted(self, weights: Floats) -> Floats:
        if self.owed is None:
            return weights + weights @ self._correction
        return weights + _TRUST * self.hessian.solve(weights @ self.errors + self.owed)

    def rounded(self, weights: Floats, grid: Grid) -> Quantized:
        return round_to(grid, self.fitted(weights), self.hessian).codes
