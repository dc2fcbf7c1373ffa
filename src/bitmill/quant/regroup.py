"""Weights whose inputs are assigned to blocks one by one, as by ONNX's and GPTQ's `g_idx`."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitmill.quant import bitstream
from bitmill.quant.blockwise import Blockwise
from bitmill.quant.quantized import Quantized


def regroup(weights: Quantized, g_idx: NDArray[Any]) -> Quantized:
    """Input k takes the scale and zero point of block `g_idx[k]`.

    Columns are sorted by block and each block is padded, so that kernels see ordinary blocks.
    """
    inputs = weights.shape[-1]
    size = weights.block_size
    blocks = weights.scales[0].values.shape[-1]
    if g_idx.dtype.kind not in "iu":
        raise TypeError(f"g_idx must hold integers, not {g_idx.dtype}.")
    if g_idx.shape != (inputs,):
        raise ValueError(f"g_idx must have shape [{inputs}] (K), not {list(g_idx.shape)}.")
    if len(outside := g_idx[(g_idx < 0) | (g_idx >= blocks)]):
        raise ValueError(f"g_idx must name blocks from 0 to {blocks - 1}, but holds {outside[0]}.")
    if size is None or np.array_equal(g_idx, np.arange(inputs) // size):
        return weights

    members = np.bincount(g_idx.astype(np.int64), minlength=blocks)
    copies = -(-members // size)
    padding = copies * size - members
    order = np.full(copies.sum() * size, -1, np.int32)
    order[np.arange(inputs) + np.repeat(padding.cumsum() - padding, members)] = np.argsort(g_idx, kind="stable")

    def repeated(parameter: Blockwise) -> Blockwise:
        return replace(parameter, values=np.repeat(parameter.values, copies, axis=-1))

    codes = bitstream.unpack(weights.stream, weights.coding.width, inputs)
    return replace(
        weights,
        stream=bitstream.pack(np.take(codes, order, axis=-1), weights.coding.width),
        scales=tuple(map(repeated, weights.scales)),
        zero=repeated(weights.zero) if isinstance(weights.zero, Blockwise) else weights.zero,
        order=order,
    )
