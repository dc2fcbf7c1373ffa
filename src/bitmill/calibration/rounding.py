"""Rounds a matrix so that its outputs, and not its weights, come out closest.

With H the inputs' second moments, a row's error e costs e H e'. Factored as H = U D U', with U unit
upper triangular, that is the sum over k of D[k] * (e U)[k] ** 2. So columns are rounded in turn, each
towards the value that cancels the errors before it. This is GPTQ, in the form that needs no inverse.
"""

from dataclasses import dataclass

import numpy as np
import scipy.linalg

from bitmill import jit
from bitmill.calibration.encodings import Grid
from bitmill.kernels.quantize import feedback
from bitmill.quant import bitstream
from bitmill.quant.blockwise import block_count
from bitmill.quant.floats import Floats
from bitmill.quant.quantized import Quantized
from bitmill.runtime.places import Argument
from bitmill.runtime.plan import Plan, Step

# Added to H's diagonal. Few tokens for many inputs show correlations that are only chance.
_LEAST_DAMPING = 0.01
_DAMPING_PER_INPUT = 1.5


@dataclass(frozen=True)
class Rounded:
    codes: Quantized
    floats: Floats
    loss: float  # Under the damped H.


class Hessian:
    def __init__(self, moments: Floats, tokens: float) -> None:
        diagonal = moments.diagonal()
        share = _LEAST_DAMPING + _DAMPING_PER_INPUT * len(moments) / tokens
        typical = float(np.median(diagonal)) or float(diagonal.mean()) or 1
        damped = moments[::-1, ::-1].copy()  # Reversed, the usual lower factor is our upper one.
        damped.flat[:: len(moments) + 1] += (share * (diagonal + typical) / 2)[::-1]
        self._factor: Floats = scipy.linalg.cholesky(damped.T, lower=True, overwrite_a=True, check_finite=False)
        upper = self._factor[::-1, ::-1]
        self.variances: Floats = upper.diagonal() ** 2
        self._feedback = np.ascontiguousarray((upper / upper.diagonal()).T)

    @staticmethod
    def of(x: Floats, emphasis: Floats) -> "Hessian":
        """From rows of inputs, and how much each matters."""
        weighted = x * np.sqrt(emphasis)[:, None]
        return Hessian(weighted.T @ weighted, float(emphasis.sum() ** 2 / (emphasis**2).sum()))

    def solve(self, products: Floats) -> Floats:
        """The weights w with w H = products: the least-squares fit, if those are outputs times inputs."""
        solved: Floats = scipy.linalg.cho_solve((self._factor, True), products.T[::-1], check_finite=False)
        return solved[::-1].T

    def round(self, weights: Floats, grid: Grid) -> Rounded:
        (outputs, inputs) = weights.shape
        length = grid.block
        rows = -(-outputs // feedback.ROWS) * feedback.ROWS
        blocks = block_count(inputs, length)
        errors = np.zeros((rows, blocks * length), np.float32)  # The weights, until they are rounded.
        errors[:outputs, :inputs] = weights
        search = grid.search(errors)

        within = np.zeros((length, length), np.float32)
        variances = np.zeros(length, np.float32)
        settings = feedback.Block.fill(length=length, top=2**grid.bits - 1, feedback=within, variances=variances)
        tried = feedback.CANDIDATES
        widths = {"given": length, "scales": tried, "minimums": tried, "codes": length, "chosen": 1}
        arguments = {name: Argument(feedback.ROWS * width) for name, width in widths.items()}
        step = Step(jit.native(feedback.round_blocks), settings, feedback.RoundCall.bind(**arguments))
        plan = Plan([step], *arguments.values())

        given, levels = np.zeros((2, rows, length), np.float32)
        codes = np.empty(errors.shape, np.uint8)
        chosen = np.empty((blocks, rows), np.float32)
        firsts = np.arange(rows) * tried
        loss = 0.0
        for block, start in enumerate(range(0, inputs, length)):
            stop = min(start + length, inputs)
            if (count := stop - start) < length:
                within[:] = variances[:] = 0
            within[:count, :count] = self._feedback[start:stop, start:stop]
            variances[:count] = self.variances[start:stop]
            np.matmul(errors[:, :stop], self._feedback[start:stop, :stop].T, out=given[:, :count])
            scales, minimums = search.candidates(block, lambda: given @ np.linalg.inv(within).T)
            plan(rows // feedback.ROWS, given, scales, minimums, levels, chosen[block])
            codes[:, start : start + length] = levels
            picks = (firsts + chosen[block].astype(np.intp))[:, None]
            levels *= scales.take(picks)
            levels -= minimums.take(picks)
            errors[:, start : start + length] -= levels
            loss += float((np.square(given - levels @ within.T) @ variances).sum())

        stream = bitstream.pack(codes[:outputs, :inputs], grid.bits)
        quantized = search.finish((outputs, inputs), stream, chosen.T[:outputs].astype(np.uint8, order="C"))
        return Rounded(quantized, weights - errors[:outputs, :inputs], loss)


def uniform(inputs: int) -> Hessian:
    """Counts every weight alike."""
    return Hessian(np.eye(inputs, dtype=np.float32), np.inf)
