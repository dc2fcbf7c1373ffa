"""Rounds a matrix so that its outputs come out closest, given a summary of its inputs.

Every CPU that has fused multiply-add gives the same codes.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitmill.base import checks
from bitmill.kernels.quantize import encode, low_rank, rescale, search
from bitmill.kernels.quantize.low_rank import BLOCK
from bitmill.ops import quantize as plain
from bitmill.quant.bitstream import pad_last
from bitmill.quant.blockwise import Blockwise, block_count
from bitmill.quant.coding import coding_for
from bitmill.quant.floats import Floats
from bitmill.quant.quantized import Quantized, from_stream
from bitmill.runtime.places import Argument, Buffer
from bitmill.runtime.plan import Plan
from bitmill.runtime.step import Step
from bitmill.simd import jit
from bitmill.simd.types import U8


@dataclass(frozen=True)
class Guide:
    """An error e in a row costs e H e', where H = diag(importance) + directions @ directions.T.

    The weights are first multiplied by the factors, and H is that of the result.
    """

    importance: Floats  # [input], or [expert][input].
    directions: Floats | None  # [input][RANK]
    column_factors: Floats  # In the shape of `importance`.
    row_factors: Floats | None = None  # [output], or [expert][output].


def quantize_guided(floats: NDArray[Any], guide: Guide, bits: int, symmetric: bool) -> Quantized:
    coding = coding_for(bits)
    matrices = floats if floats.ndim == 3 else floats[None]
    count, outputs, inputs = matrices.shape
    blocks = block_count(inputs, BLOCK)
    by_column = np.stack([_by_block(guide.importance), guide.column_factors], axis=-2)
    by_column = np.broadcast_to(by_column, (count, 2, inputs))
    by_row = np.broadcast_to(1 if guide.row_factors is None else guide.row_factors, (count, outputs))
    row_factors = by_row.astype(np.float32).ravel()
    importance, column_factors = current = np.empty((2, inputs), np.float32)

    given, widened, widening = plain.as_float32(matrices)
    weights, factors = Buffer(inputs), Argument(1)
    places = {"weights": weights, "scales": Argument(blocks), "zeros": Argument(blocks)}
    stream = Argument(-(-inputs * coding.width // 8), U8)
    rescaling = Step(
        jit.native(rescale.rescale),
        rescale.Columns.fill(inputs=inputs, factors=column_factors),
        rescale.RescaleCall.bind(weights=widened, row_factors=factors, y=weights),
    )

    def run(steps: list[Step], *arrays: NDArray[Any]) -> None:
        plan = Plan([*widening, rescaling, *steps], given, factors, places["scales"], places["zeros"], stream)
        for part, rows in plain.parts_for(given, matrices):
            current[:] = by_column[part.start // outputs]
            plan(len(rows), rows, row_factors[part], *(array[part] for array in arrays))

    scales, zeros = np.empty((2, count * outputs, blocks), np.float32)
    codes = np.empty((count * outputs, stream.width), np.uint8)
    settings = plain.search_settings(inputs, BLOCK, coding, importance)
    searching = Step(jit.native(search.search, coding, symmetric, True), settings, search.SearchCall.bind(**places))
    run([searching], scales, zeros, codes)
    if not np.isfinite(scales).all():
        checks.finite_float32("floats", floats)
    two_levels = None if symmetric or scales.min() < 0 else _in_two_levels(scales.reshape(*floats.shape[:-1], -1))
    scales = plain.to_16_bits(scales) if two_levels is None else _product(*two_levels).reshape(scales.shape)

    settings = encode.EncodeSettings.fill(inputs=inputs, block=BLOCK)
    steps = [Step(jit.native(encode.encode, coding), settings, encode.EncodeCall.bind(**places, stream=stream))]
    if guide.directions is not None:
        gains = np.empty_like(directions := np.ascontiguousarray(guide.directions))
        settings = low_rank.LowRank.fill(inputs=inputs, diagonal=guide.importance, directions=directions, gains=gains)
        Plan([Step(jit.native(low_rank.find_gains), settings)])(1)
        steps.insert(0, Step(jit.native(low_rank.feed_errors, coding), settings, low_rank.FeedCall.bind(**places)))
    run(steps, scales, zeros, codes)
    by_block = (*floats.shape[:-1], -1)
    scales, zeros = scales.reshape(by_block), zeros.reshape(by_block)
    quantized = from_stream(floats.shape, coding, codes.reshape(by_block), scales, None if symmetric else zeros, BLOCK)
    return replace(quantized, scales=two_levels) if two_levels else quantized


def _in_two_levels(scales: Floats) -> tuple[Blockwise, Blockwise]:
    """Makes each scale a byte, in a unit that its row shares, as in llama.cpp's K-quants."""
    least_unit = scales.max(axis=-1, keepdims=True) / np.float32(255)
    units = Blockwise((least_unit.view(np.uint32) + 0xFFFF >> 16).astype(np.uint16), None, "bfloat16")
    multiples = np.rint(scales / np.where(least_unit > 0, units.floats(), 1)).clip(1, 255)
    return Blockwise(multiples.astype(np.uint8), BLOCK, "uint8"), units


def _product(multiples: Blockwise, units: Blockwise) -> Floats:
    return multiples.floats() * units.floats()


def _by_block(importance: Floats) -> Floats:
    """The search wants a mean of 1 in each block."""
    inputs = importance.shape[-1]
    starts = np.arange(0, inputs, BLOCK)
    sums = pad_last(importance, len(starts) * BLOCK).reshape(*importance.shape[:-1], -1, BLOCK).sum(axis=-1)
    means = sums / np.minimum(inputs - starts, BLOCK).astype(np.float32)
    relative: Floats = importance / means.repeat(BLOCK, axis=-1)[..., :inputs]
    return relative
