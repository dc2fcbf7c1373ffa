"""GGUF's block types. Each decoder takes blocks as rows of bytes, and changes no value."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitmill import checks
from bitmill.kernels.quantize.bit_moves import BitMoves
from bitmill.quant import bitstream
from bitmill.quant.blockwise import Blockwise
from bitmill.quant.coding import CODINGS, MXFP4, TERNARY, Coding, codebook
from bitmill.quant.floats import small_float
from bitmill.quant.quantized import Quantized

Bytes = NDArray[Any]  # Always uint8, which NumPy's annotations lose in a shift.
# One code per weight; the factors of the scale; the factors of the offset. A factor is [blocks, parts of a block].
Decoded = tuple[Bytes, Sequence[NDArray[Any]], Sequence[NDArray[Any]]]

_WEIGHTS_AT_ONCE = 1 << 19
IQ4 = codebook("iq4", [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])


@dataclass(frozen=True)
class BlockType:
    name: str
    weights: int
    nbytes: int
    coding: Coding
    zero: float
    decode: Callable[[Bytes], Decoded]
    only_moves_bits: bool = True  # Then `decode` is run as machine code.

    def read(self, data: Bytes, shape: tuple[int, ...]) -> Quantized:
        blocks = data.reshape(-1, self.nbytes)
        stream, *factors = self._bit_moves(blocks) if self.only_moves_bits else self._in_parts(blocks)
        parameters = tuple(self._parameter(factor, shape) for factor in factors)
        scales = self.decode(blocks[:1])[1]
        # Ternary types have a fourth bit pattern, which their own code reads as +2.
        coding = CODINGS[2] if self.coding == TERNARY and (stream & stream >> 1 & 0x55).any() else self.coding
        rows = stream.reshape(*shape[:-1], -1)
        return Quantized(shape, coding, rows, parameters[: len(scales)], self.zero, parameters[len(scales) :])

    def _stream_and_factors(self, blocks: Bytes) -> list[NDArray[Any]]:
        codes, scales, offsets = self.decode(blocks)
        return [bitstream.pack(codes, self.coding.width), *scales, *offsets]

    @cached_property
    def _bit_moves(self) -> BitMoves:
        return BitMoves(self._stream_and_factors, self.nbytes)

    def _in_parts(self, blocks: Bytes) -> list[NDArray[Any]]:
        count = _WEIGHTS_AT_ONCE // self.weights
        parts = (self._stream_and_factors(blocks[start : start + count]) for start in range(0, len(blocks), count))
        return [np.concatenate(arrays) for arrays in zip(*parts, strict=True)]

    def _parameter(self, values: NDArray[Any], shape: tuple[int, ...]) -> Blockwise:
        size = self.weights // values.shape[1]
        values = values.reshape(*shape[:-1], -1)
        checks.require_finite("scales", values)
        if values.dtype == np.float32:
            return Blockwise.narrowest_floats(values, size)
        return (
            Blockwise.narrowest(values, size)
            if values.dtype == np.uint8
            else Blockwise(values, size, values.dtype.name)
        )


def _half(blocks: Bytes, at: int) -> NDArray[np.float16]:
    return blocks[:, at : at + 2].copy().view(np.float16)


def _fields(data: Bytes, bits: int, run: int) -> Bytes:
    """In each `run` bytes: the lowest field of every byte, then the next field of every byte, and so on."""
    runs = data.reshape(len(data), -1, 1, run)
    return (runs >> np.arange(0, 8, bits, dtype=np.uint8)[:, None] & (1 << bits) - 1).reshape(len(data), -1)


def _five_bits(blocks: Bytes) -> Bytes:
    codes = _nibbles(blocks)
    codes |= np.unpackbits(blocks[:, -20:-16], axis=1, bitorder="little") << 4
    return codes


def _minus_32(six_bits: Bytes) -> NDArray[np.int8]:
    return np.subtract(six_bits.view(np.int8), 32)


def _q2_k(blocks: Bytes) -> Decoded:
    pairs = blocks[:, :16]
    return _fields(blocks[:, 16:80], 2, 32), [pairs & 15, _half(blocks, 80)], [pairs >> 4, -_half(blocks, 82)]


def _q3_k(blocks: Bytes) -> Decoded:
    scales = _minus_32(_fields(blocks[:, 96:104], 4, 8) | _fields(blocks[:, 104:108], 2, 4) << 4)
    return _fields(blocks[:, 32:96], 2, 32) | _fields(blocks[:, :32], 1, 32) << 2, [scales, _half(blocks, 108)], []


def _q4_or_q5_k(blocks: Bytes) -> Decoded:
    """Of eight 6-bit scales, four lie whole. The rest borrow the top bits of those bytes. So do the minimums."""
    scales = blocks[:, 4:8]
    minimums = blocks[:, 8:12]
    nibbles = blocks[:, 12:16]
    scales = np.hstack([scales & 63, nibbles & 15 | scales >> 6 << 4])
    minimums = np.hstack([minimums & 63, nibbles >> 4 | minimums >> 6 << 4])
    codes = _fields(blocks[:, -128:], 4, 32)
    if blocks.shape[1] == 176:
        codes |= _fields(blocks[:, 16:48], 1, 32) << 4
    return codes, [scales, _half(blocks, 0)], [minimums, -_half(blocks, 2)]


def _q6_k(blocks: Bytes) -> Decoded:
    codes = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) << 4
    return codes, [blocks[:, 192:208].view(np.int8), _half(blocks, 208)], []


def _iq4_xs(blocks: Bytes) -> Decoded:
    scales = _minus_32(_fields(blocks[:, 4:8], 4, 1) | _fields(blocks[:, 2:4], 2, 1) << 4)
    return _fields(blocks[:, 8:], 4, 16), [scales, _half(blocks, 0)], []


def _tq1_0(blocks: Bytes) -> Decoded:
    """A byte is a fraction of 256. Multiplying by 3, and wrapping, brings each base-3 digit to the top."""
    runs = [(blocks[:, :32], 5), (blocks[:, 32:48], 5), (blocks[:, 48:52], 4)]
    lifted = np.hstack([run * np.uint8(3**place) for run, digits in runs for place in range(digits)])
    return (lifted.astype(np.uint16) * 3 >> 8).astype(np.uint8), [_half(blocks, 52)], []


def _mxfp4(blocks: Bytes) -> Decoded:
    return _fields(blocks[:, 1:], 4, 16), [blocks[:, :1].view(small_float("float8_e8m0fnu"))], []


def _scale_first(codes: Callable[[Bytes], Bytes]) -> Callable[[Bytes], Decoded]:
    return lambda blocks: (codes(blocks), [_half(blocks, 0)], [])


def _scale_and_offset_first(codes: Callable[[Bytes], Bytes]) -> Callable[[Bytes], Decoded]:
    return lambda blocks: (codes(blocks), [_half(blocks, 0)], [_half(blocks, 2)])


def _nibbles(blocks: Bytes) -> Bytes:
    return _fields(blocks[:, -16:], 4, 16)


def _q1_0(blocks: Bytes) -> Decoded:
    return _fields(blocks[:, 2:], 1, 1), [_half(blocks, 0).astype(np.float32) * 2], []


BLOCK_TYPES = {
    2: BlockType("Q4_0", 32, 18, CODINGS[4], 8, _scale_first(_nibbles)),
    3: BlockType("Q4_1", 32, 20, CODINGS[4], 0, _scale_and_offset_first(_nibbles)),
    6: BlockType("Q5_0", 32, 22, CODINGS[5], 16, _scale_first(_five_bits)),
    7: BlockType("Q5_1", 32, 24, CODINGS[5], 0, _scale_and_offset_first(_five_bits)),
    8: BlockType("Q8_0", 32, 34, CODINGS[8], 128, _scale_first(lambda blocks: blocks[:, 2:] ^ 0x80)),
    10: BlockType("Q2_K", 256, 84, CODINGS[2], 0, _q2_k),
    11: BlockType("Q3_K", 256, 110, CODINGS[3], 4, _q3_k),
    12: BlockType("Q4_K", 256, 144, CODINGS[4], 0, _q4_or_q5_k),
    13: BlockType("Q5_K", 256, 176, CODINGS[5], 0, _q4_or_q5_k),
    14: BlockType("Q6_K", 256, 210, CODINGS[6], 32, _q6_k),
    20: BlockType("IQ4_NL", 32, 18, IQ4, IQ4.zero, _scale_first(_nibbles)),
    23: BlockType("IQ4_XS", 256, 136, IQ4, IQ4.zero, _iq4_xs),
    34: BlockType("TQ1_0", 256, 54, TERNARY, 1, _tq1_0, only_moves_bits=False),
    35: BlockType("TQ2_0", 256, 66, TERNARY, 1, lambda b: (_fields(b[:, :64], 2, 32), [_half(b, 64)], [])),
    39: BlockType("MXFP4", 32, 17, MXFP4, MXFP4.zero, _mxfp4),
    41: BlockType("Q1_0", 128, 18, CODINGS[1], 0.5, _q1_0, only_moves_bits=False),
    42: BlockType("Q2_0", 64, 18, TERNARY, 1, _scale_first(lambda blocks: _fields(blocks[:, 2:], 2, 1))),
}
PLAIN_TYPES = {0: ("F32", "float32", 4), 1: ("F16", "float16", 2), 30: ("BF16", "bfloat16", 2)}
I2_S = 36
# Those we lack, and the nearest that we have.
LACKING = {
    **{id: (name, "Q2_K") for id, name in {16: "IQ2_XXS", 17: "IQ2_XS", 19: "IQ1_S", 22: "IQ2_S", 29: "IQ1_M"}.items()},
    18: ("IQ3_XXS", "Q3_K"),
    21: ("IQ3_S", "Q3_K"),
    40: ("NVFP4", "MXFP4"),
    142: ("PQ2_0", "Q2_0"),
    143: ("PTQ1_0", "TQ1_0"),
}


def read_i2_s(data: Bytes, shape: tuple[int, ...]) -> Quantized:
    """bitnet.cpp's type: TQ2_0's runs with the highest field first, and one scale after the whole tensor."""
    count = math.prod(shape) // 4
    codes = _fields(data[:count].reshape(-1, 32), 2, 32).reshape(-1, 4, 32)[:, ::-1].reshape(shape)
    codes[codes == 3] = 1
    scales = np.full((*shape[:-1], 1), data[count : count + 4].view(np.float32)[0])
    return Quantized.from_codes(codes, scales, bits="ternary", block_size=None)
