"""Rounds each weight to a level, so that a matrix's outputs, and not its weights, come out closest."""

import abc
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from bitmill.calibration.grids.hessian import Hessian
from bitmill.kernels.quantize import feedback
from bitmill.quant import bitstream
from bitmill.quant.blockwise import block_count
from bitmill.quant.floats import Floats
from bitmill.quant.quantized import Quantized
from bitmill.runtime.places import Argument
from bitmill.runtime.plan import Plan
from bitmill.runtime.step import Step
from bitmill.simd import jit


@dataclass(frozen=True)
class Rounded:
    codes: Quantized
    floats: Floats
    loss: float  # Under the damped H.


class Grid(Protocol):
    """A form that a matrix can be rounded to."""

    @property
    def bits(self) -> float: ...

    @property
    def block(self) -> int: ...

    def fits(self, inputs: int) -> bool: ...

    def nbytes(self, outputs: int, inputs: int) -> int: ...

    def round(self, weights: Floats, hessian: Hessian) -> Rounded:
        """Weights that are already in the Hessian's basis."""


def round_to(grid: Grid, weights: Floats, hessian: Hessian) -> Rounded:
    hadamard_transform = hessian.hadamard_transform
    transformed = grid.round(hadamard_transform.apply(weights), hessian)
    return Rounded(
        replace(transformed.codes, hadamard=hadamard_transform.hadamard),
        hadamard_transform.undo(transformed.floats),
        transformed.loss,
    )


class ScaleSearch(abc.ABC):
    """The scales of one matrix. A weight is code * scale - minimum."""

    @abc.abstractmethod
    def candidates(self, block: int, weights: Callable[[], Floats]) -> tuple[Floats, Floats]:
        """Scales and minimums, each [row][candidate]. `weights` gives the block's, with the errors so far fed in."""

    @abc.abstractmethod
    def finish(self, shape: tuple[int, int], stream: NDArray[np.uint8], chosen: NDArray[np.uint8]) -> Quantized:
        """`chosen` is each block's candidate, as [row][block]."""


class LevelGrid(abc.ABC):
    """Each block of weights has evenly spaced levels, and tries several candidates for their scale."""

    bits: int
    block: int

    @abc.abstractmethod
    def search(self, weights: Floats) -> ScaleSearch: ...

    def round(self, weights: Floats, hessian: Hessian) -> Rounded:
        (outputs, inputs) = weights.shape
        length = self.block
        rows = -(-outputs // feedback.ROWS) * feedback.ROWS
        blocks = block_count(inputs, length)
        errors = np.zeros((rows, blocks * length), np.float32)  # The weights, until they are rounded.
        errors[:outputs, :inputs] = weights
        search = self.search(errors)

        within = np.zeros((length, length), np.float32)
        variances = np.zeros(length, np.float32)
        settings = feedback.BlockToRound.fill(length=length, top=2**self.bits - 1, feedback=within, variances=variances)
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
            within[:count, :count] = hessian.feedback[start:stop, start:stop]
            variances[:count] = hessian.variances[start:stop]
            np.matmul(errors[:, :stop], hessian.feedback[start:stop, :stop].T, out=given[:, :count])
            scales, minimums = search.candidates(block, lambda: given @ np.linalg.inv(within).T)
            plan(rows // feedback.ROWS, given, scales, minimums, levels, chosen[block])
            codes[:, start : start + length] = levels
            picks = (firsts + chosen[block].astype(np.intp))[:, None]
            levels *= scales.take(picks)
            levels -= minimums.take(picks)
            errors[:, start : start + length] -= levels
            loss += float((np.square(given - levels @ within.T) @ variances).sum())

        stream = bitstream.pack(codes[:outputs, :inputs], self.bits)
        quantized = search.finish((outputs, inputs), stream, chosen.T[:outputs].astype(np.uint8, order="C"))
        return Rounded(quantized, weights - errors[:outputs, :inputs], loss)
