"""Rounds a matrix to trellis codes, a group of inputs at a time, with error feedback as in `rounding`."""

from dataclasses import dataclass

import numpy as np

from bitmill.calibration.grids.hessian import Hessian
from bitmill.calibration.grids.rounding import Rounded
from bitmill.kernels.quantize import beam
from bitmill.kernels.quantize.beam import FRAME, NEAR, WINDOW
from bitmill.quant import bitstream
from bitmill.quant.blockwise import Blockwise
from bitmill.quant.coding import Coding
from bitmill.quant.floats import Floats
from bitmill.quant.quantized import Quantized
from bitmill.quant.trellis import GROUP, PATTERNS, TAPS, Trellis, fits
from bitmill.runtime.places import Argument
from bitmill.runtime.plan import Plan
from bitmill.runtime.step import Step
from bitmill.simd import jit
from bitmill.simd.types import U8

_ABOVE_THE_BOUND = 1.35  # The codes' squared error on Gaussian weights, over the least that their bits allow.
_HEADROOM = 1.03  # A scale that is too small costs more than one that is too large.


@dataclass(frozen=True)
class TrellisGrid:
    """Trellis codes, and a bfloat16 scale for each row. More `beam_width` find better codes, in as much more time."""

    coding: Coding
    beam_width: int = 16
    block = GROUP

    @property
    def trellis(self) -> Trellis:
        assert self.coding.trellis
        return self.coding.trellis

    @property
    def bits(self) -> float:
        return self.trellis.bits

    def fits(self, inputs: int) -> bool:
        return fits(inputs)

    def nbytes(self, outputs: int, inputs: int) -> int:
        return outputs * (int(inputs * self.bits) // 8 + 2)

    def round(self, weights: Floats, hessian: Hessian) -> Rounded:
        (outputs, inputs) = weights.shape
        search = _GroupSearch(self.trellis, self.beam_width)
        stored = search.scales(weights, hessian)
        scales = stored.floats()
        errors = weights / np.where(scales, scales, 1)  # The weights, until they are rounded.
        levels = np.zeros((outputs, inputs + WINDOW), np.float32)
        nibbles = np.empty((inputs // GROUP, outputs, self.trellis.sections), np.uint8)
        given = np.zeros((outputs, FRAME), np.float32)
        found = np.empty((outputs, WINDOW), np.float32)
        losses = np.zeros(outputs, np.float32)
        for start, own in zip(range(0, inputs, GROUP), nibbles, strict=True):
            stop = min(start + WINDOW, inputs)
            count = stop - start
            within = hessian.feedback[start:stop, start:stop]
            variances = hessian.variances[start:stop]
            np.matmul(errors[:, :stop], hessian.feedback[start:stop, :stop].T, out=given[:, :count])
            search.weigh(within, variances)
            search.plan(outputs, given, own, found)
            errors[:, start:stop] -= found[:, :count]
            levels[:, start : start + WINDOW] += found
            losses += np.square(given[:, :GROUP] - found[:, :GROUP] @ within[:GROUP, :GROUP].T) @ variances[:GROUP]
        stream = bitstream.pack(nibbles.swapaxes(0, 1).reshape(outputs, -1), 4)
        codes = Quantized(weights.shape, self.coding, stream, (stored,), 0)
        return Rounded(codes, levels[:, :inputs] * scales, float(losses @ np.square(scales[:, 0])))


class _GroupSearch:
    """The kernel, and its tables. Sizes are in the patterns' own unit."""

    def __init__(self, trellis: Trellis, beam_width: int) -> None:
        sections = trellis.sections
        patterns = trellis.patterns(WINDOW)
        powers = np.square(patterns).mean(axis=1)
        self._share = _ABOVE_THE_BOUND * 4**-trellis.bits  # Of the weights' variance, which becomes error.
        self._variance = float(powers.sum()) / GROUP / (1 - self._share)  # Of the weights that it is made for.
        self._positives = patterns[:, :PATTERNS].reshape(-1, WINDOW)
        # What sections after each one, and the next group's, will still add to each input.
        self._unsettled = powers[::-1].cumsum(axis=0)[::-1] - powers
        self._unsettled[:, GROUP:] += powers[:, : WINDOW - GROUP].sum(axis=0)
        starts = np.array([trellis.start(section) for section in range(sections)], np.int64)
        before = np.append(0, starts[:-1])
        self._starts = starts.tolist()
        self._is_reached = np.arange(WINDOW) < np.minimum(starts + TAPS, before + NEAR)[:, None]
        self._near = before[:, None] + np.arange(NEAR)
        self._taps = starts[:, None] + np.arange(TAPS)

        self._steps = np.zeros((sections, 2 * PATTERNS, FRAME), np.float32)
        self._changes = np.zeros((sections, NEAR), np.float32)
        self._crosses = np.zeros((sections, PATTERNS, TAPS), np.float32)
        self._squares = np.zeros((sections, PATTERNS), np.float32)
        settings = beam.Group.fill(
            sections=sections,
            advances=starts - before,
            steps=self._steps,
            changes=self._changes,
            crosses=self._crosses,
            squares=self._squares,
            patterns=patterns,
        )
        arguments = {"given": Argument(FRAME), "nibbles": Argument(sections, U8), "levels": Argument(WINDOW)}
        step = Step(jit.native(beam.search_groups, beam_width), settings, beam.BeamCall.bind(**arguments))
        self.plan = Plan([step], *arguments.values())

    def scales(self, weights: Floats, hessian: Hessian) -> Blockwise:
        """Errors that are fed on make the later weights larger."""
        fed = np.einsum("jk,jk->j", hessian.feedback, hessian.feedback) - 1
        growth = 1 + self._share * float(np.average(fed, weights=hessian.variances))
        squares = np.einsum("nk,nk->n", weights, weights, dtype=np.float64)[:, None] / weights.shape[1]
        scales = (_HEADROOM * np.sqrt(squares * growth / self._variance)).astype(np.float32)
        return Blockwise((scales.view(np.uint32) + 0x8000 >> 16).astype(np.uint16), None, "bfloat16")

    def weigh(self, within: Floats, variances: Floats) -> None:
        """Sets the costs for a group with this feedback.

        A residual costs as little as later sections are likely to take it up.
        """
        count = len(variances)
        relative = np.zeros(WINDOW, np.float32)
        relative[:count] = variances / variances.mean()
        weights = self._is_reached * relative / (self._share * self._variance + relative * self._unsettled)
        fed = (self._positives[:, :count] @ within.T).reshape(-1, PATTERNS, count)
        for section, start in enumerate(self._starts):
            self._steps[section, :PATTERNS, : count - start] = fed[section, :, start:]
        np.negative(self._steps[:, :PATTERNS], out=self._steps[:, PATTERNS:])
        self._changes[:] = np.take_along_axis(np.diff(weights, axis=0, prepend=0), self._near, axis=1)
        taps = self._steps[:, :PATTERNS, :TAPS]
        self._crosses[:] = 2 * np.take_along_axis(weights, self._taps, axis=1)[:, None] * taps
        self._squares[:] = (self._crosses * taps).sum(axis=2) / 2
