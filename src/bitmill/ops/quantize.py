"""Rounds float weights to codes."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from bitmill.base import checks
from bitmill.kernels.quantize import encode, search
from bitmill.kernels.rowwise import halves
from bitmill.quant.blockwise import block_count
from bitmill.quant.coding import TERNARY, Coding, coding_for
from bitmill.quant.floats import Floats, small_float
from bitmill.quant.fp4 import quantize_fp4
from bitmill.quant.quantized import Quantized, from_stream
from bitmill.runtime.calls import Call
from bitmill.runtime.places import Argument, Buffer, Place
from bitmill.runtime.plan import Plan
from bitmill.runtime.step import Step
from bitmill.simd import jit
from bitmill.simd.records import Memory
from bitmill.simd.types import F32, U16

_PROBED_AT_ONCE = 1 << 14  # Most weights show at once that they cannot be kept exactly.
_ROUNDED_AT_ONCE = 1 << 19
# By width: how far the best scale of 32 weights may lie below the one that covers them.
_SHRINK = {1: 0.7, 2: 0.55, 3: 0.35, 4: 0.2, 5: 0.1, 6: 0.05, 7: 0.03, 8: 0.015}
_WIDENING: dict[str, Callable[[Place, Place], Step]] = {
    "float16": partial(halves.step, widen=True),
    "bfloat16": halves.from_bfloat16_step,
}


class _Default(int):
    """Tells a default from the same number given on purpose."""


_DEFAULT_BLOCK = _Default(32)


def quantize(
    floats: ArrayLike, *, bits: int | str, block_size: int | None = _DEFAULT_BLOCK, symmetric: bool = False
) -> Quantized:
    """Quantizes [N, K] or [E, N, K] weights, with each block's scale chosen for the least error.

    `bits` is 1 to 8, "ternary", "mxfp4" (block 32) or "nvfp4" (block 16).
    `block_size` is a multiple of 16, or None for one scale per row.
    Unless `symmetric`, each block also gets a zero point. Weights that are already ternary or
    binary are kept exactly.
    """
    weights = checks.floats("floats", floats)
    coding = coding_for(bits)
    checks.weight_shape("floats", weights.shape)
    block_size = coding.block if block_size is _DEFAULT_BLOCK else checks.block_size(block_size)
    if coding.levels:
        if block_size != coding.block:
            raise ValueError(f"bits={bits!r} has blocks of {coding.block}, not {block_size}. Leave block_size out.")
        return quantize_fp4(weights, coding)
    *leading, inputs = weights.shape
    matrices = weights if weights.ndim == 3 else weights[None]
    block = min(block_size or inputs, inputs)
    symmetric = bool(symmetric) or coding == TERNARY

    scales = np.zeros((math.prod(leading), block_count(inputs, block_size)), np.float32)
    zeros = np.full_like(scales, coding.zero)
    if not _keep_exactly(matrices, block, coding, symmetric, scales, zeros):
        _search(matrices, block, coding, symmetric, scales, zeros)
        if not np.isfinite(scales).all():
            checks.finite_float32("floats", weights)
        scales = to_16_bits(scales)
        if coding.width == 1:  # Any other's are whole.
            zeros = zeros.astype(np.float16).astype(np.float32)

    stream = _encode(matrices, block, coding, scales, zeros)
    stream = stream.reshape(*leading, stream.shape[-1])
    scales, zeros = (array.reshape(*leading, array.shape[-1]) for array in (scales, zeros))
    return from_stream(weights.shape, coding, stream, scales, None if symmetric else zeros, block_size)


def _in_parts(matrices: NDArray[Any], weights_at_once: int, dtype: DTypeLike) -> Iterator[tuple[slice, NDArray[Any]]]:
    """Rows, and where they are among those of all the matrices."""
    _, rows, inputs = matrices.shape
    count = max(weights_at_once // max(inputs, 1), 1)
    for index, matrix in enumerate(matrices if matrices.size else ()):
        for start in range(0, rows, count):
            with np.errstate(over="ignore"):
                part = np.ascontiguousarray(matrix[start : start + count], dtype)
            yield slice(index * rows + start, index * rows + start + len(part)), part


def _spread(per_block: Floats, block: int, inputs: int) -> Floats:
    return np.repeat(per_block, block, axis=1)[:, :inputs]


def _keep_exactly(
    matrices: NDArray[Any], block: int, coding: Coding, symmetric: bool, scales: Floats, zeros: Floats
) -> bool:
    """Fills in the scales and zero points if every block holds only 0 and ±a, and the codes can say so."""
    for part, x in _in_parts(matrices, _PROBED_AT_ONCE, np.float32):
        starts = np.arange(0, x.shape[1], block)
        low = np.minimum.reduceat(x, starts, axis=1)
        high = np.maximum.reduceat(x, starts, axis=1)
        largest = np.maximum(-low, high)
        if not (largest < 2.0**126).all() or not ((x == 0) | (abs(x) == _spread(largest, block, x.shape[1]))).all():
            return False
        scales[part] = largest
        if coding.width == 1:
            has_zeros = np.logical_or.reduceat(x == 0, starts, axis=1) & (largest > 0)
            if (has_zeros & (symmetric | (low < 0) & (high > 0))).any():
                return False
            scales[part] = np.where(has_zeros, low + high, 2 * largest)
            zeros[part] = np.where(has_zeros, 0, 0.5)
    return True


def search_settings(inputs: int, block: int, coding: Coding, importance: Floats | None = None) -> Memory:
    # A longer block has rarer extremes, which it pays to clip harder.
    shrink = min(_SHRINK[coding.width] * (1 + (block.bit_length() - 6) / 8), 0.85)
    shrinks = (1 + shrink / 11 * (np.arange(search.CANDIDATES) - 11)).astype(np.float32)
    return search.SearchSettings.fill(inputs=inputs, block=block, shrinks=shrinks, importance=importance)


def _search(matrices: NDArray[Any], block: int, coding: Coding, symmetric: bool, scales: Floats, zeros: Floats) -> None:
    settings = search_settings(matrices.shape[-1], block, coding)
    function = jit.native(search.search, coding, symmetric, False)
    _each_row(function, settings, search.SearchCall, matrices, scales=scales, zeros=zeros)


def to_16_bits(scales: Floats) -> Floats:
    """Rounds to float16, or to bfloat16 if some row's scales are out of its range."""
    largest = abs(scales).max(axis=1)
    fits = ((largest == 0) | (largest >= 2.0**-16) & (largest <= 65504)).all()
    return scales.astype(np.float16 if fits else small_float("bfloat16")).astype(np.float32)


def _encode(matrices: NDArray[Any], block: int, coding: Coding, scales: Floats, zeros: Floats) -> NDArray[Any]:
    inputs = matrices.shape[-1]
    stream = np.empty((len(scales), -(-inputs * coding.width // 8)), np.uint8)
    settings = encode.EncodeSettings.fill(inputs=inputs, block=block)
    _each_row(
        jit.native(encode.encode, coding),
        settings,
        encode.EncodeCall,
        matrices,
        scales=scales,
        zeros=zeros,
        stream=stream,
    )
    return stream


def _each_row(
    function: int, settings: Memory, call: type[Call], matrices: NDArray[Any], **arrays: NDArray[Any]
) -> None:
    """Runs a kernel on the weights as float32, and on arrays that have a row for each of theirs."""
    given, floats, widening = as_float32(matrices)
    others = {name: Argument(array.shape[1], call.declared[name].element) for name, array in arrays.items()}
    plan = Plan([*widening, Step(function, settings, call.bind(weights=floats, **others))], given, *others.values())
    for part, rows in parts_for(given, matrices):
        plan(len(rows), rows, *(array[part] for array in arrays.values()))


def as_float32(matrices: NDArray[Any]) -> tuple[Argument, Place, list[Step]]:
    """Returns a plan's argument for these weights, their place as float32, and any step that takes them there."""
    inputs = matrices.shape[-1]
    widen = _WIDENING.get(matrices.dtype.name) if matrices.dtype.isnative else None
    given = Argument(inputs, U16 if widen else F32)
    floats = Buffer(inputs) if widen else given
    return given, floats, [widen(given, floats)] if widen else []


def parts_for(given: Argument, matrices: NDArray[Any]) -> Iterator[tuple[slice, NDArray[Any]]]:
    return _in_parts(matrices, _ROUNDED_AT_ONCE, np.float32 if given.element == F32 else matrices.dtype)
