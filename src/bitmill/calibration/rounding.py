"""Rounds a matrix so that its outputs, and not its weights, come out closest.

With H the inputs' second moments, a row's error e costs e H e'. Factored as H = U D U', with U unit
upper triangular, that is the sum over k of D[k] * (e U)[k] ** 2. So columns are rounded in turn, each
towards the value that cancels the errors before it. This is GPTQ, in the form that needs no inverse.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.linalg

from bitmill import jit
from bitmill.kernels.quantize import feedback
from bitmill.quant import bitstream
from bitmill.quant.blockwise import Blockwise, block_count
from bitmill.quant.coding import coding_for
from bitmill.quant.floats import Floats
from bitmill.quant.quantized import Quantized
from bitmill.runtime.places import Argument
from bitmill.runtime.plan import Plan, Step

# By width: a row's largest scale, as a share of the one that would cover its largest weight.
_REACH = {2: 0.7, 3: 0.95}
_FULL_REACH = 1.03
# Added to H's diagonal. Few tokens for many inputs show correlations that are only chance.
_LEAST_DAMPING = 0.01
_DAMPING_PER_INPUT = 1.5


class Encoding(NamedTuple):
    """Codes with no level at zero, a 4-bit scale for each block, and a bfloat16 scale for each row."""

    bits: int
    block: int

    def nbytes(self, outputs: int, inputs: int) -> int:
        return outputs * (-(-inputs * self.bits // 8) + -(-block_count(inputs, self.block) // 2) + 2)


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

    def round(self, weights: Floats, encoding: Encoding) -> Rounded:
        (outputs, inputs) = weights.shape
        (bits, length) = encoding
        rows = -(-outputs // feedback.ROWS) * feedback.ROWS
        blocks = block_count(inputs, length)
        highest = (2**bits - 1) / 2
        errors = np.zeros((rows, blocks * length), np.float32)  # The weights, until they are rounded.
        errors[:outputs, :inputs] = weights
        reach = abs(errors).max(axis=1) * np.float32(_REACH.get(bits, _FULL_REACH) / highest / (feedback.MULTIPLES - 1))
        unit_bits = (reach.view(np.uint32) >> 16).astype(np.uint16)
        units = Blockwise(unit_bits, None, "bfloat16").floats()

        within = np.zeros((length, length), np.float32)
        variances = np.zeros(length, np.float32)
        settings = feedback.Block.fill(length=length, highest=highest, feedback=within, variances=variances)
        widths = {"given": length, "units": 1, "levels": length, "multiples": 1}
        arguments = {name: Argument(feedback.ROWS * width) for name, width in widths.items()}
        step = Step(jit.native(feedback.round_blocks), settings, feedback.RoundCall.bind(**arguments))
        plan = Plan([step], *arguments.values())

        given, levels = np.zeros((2, rows, length), np.float32)
        codes = np.empty(errors.shape, np.uint8)
        multiples = np.empty((blocks, rows), np.float32)
        loss = 0.0
        for block, start in enumerate(range(0, inputs, length)):
            stop = min(start + length, inputs)
            if (count := stop - start) < length:
                within[:] = variances[:] = 0
            within[:count, :count] = self._feedback[start:stop, start:stop]
            variances[:count] = self.variances[start:stop]
            np.matmul(errors[:, :stop], self._feedback[start:stop, :stop].T, out=given[:, :count])
            plan(rows // feedback.ROWS, given, units, levels, multiples[block])
            codes[:, start : start + length] = levels + highest
            levels *= (multiples[block] * units)[:, None]
            errors[:, start : start + length] -= levels
            loss += float((np.square(given - levels @ within.T) @ variances).sum())

        scales = (
            Blockwise(multiples.T[:outputs].astype(np.uint8, order="C"), length, "uint4"),
            Blockwise(unit_bits[:outputs, None], None, "bfloat16"),
        )
        stream = bitstream.pack(codes[:outputs, :inputs], bits)
        quantized = Quantized((outputs, inputs), coding_for(bits), stream, scales, highest)
        return Rounded(quantized, weights - errors[:outputs, :inputs], loss)


def uniform(inputs: int) -> Hessian:
    """Counts every weight alike."""
    return Hessian(np.eye(inputs, dtype=np.float32), np.inf)
