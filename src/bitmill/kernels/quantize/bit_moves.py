"""Runs any function of blocks of bytes in which each bit of output is a constant, or one bit of input or its inverse.

That is all that most file formats ask. The function is written once in NumPy, and shown one bit at a time.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitmill.runtime.calls import Call, each_row
from bitmill.runtime.plan import Plan
from bitmill.runtime.step import Step
from bitmill.simd import jit
from bitmill.simd.builder import Builder
from bitmill.simd.records import Field, Record
from bitmill.simd.types import BYTES, U32, Type
from bitmill.simd.values import Value

_BLOCKS = 64  # At once, each in a lane of its own.


@dataclass(frozen=True)
class _Word:
    """Up to four bytes of a block's output: the masked and shifted words of input, and then some bits flipped."""

    nbytes: int
    terms: tuple[tuple[int, int, int], ...]  # (word, bits to the left, mask)
    flipped: int


class BitMoves:
    def __init__(self, function: Callable[[NDArray[np.uint8]], Sequence[NDArray[Any]]], block_bytes: int) -> None:
        """`function` takes [block][byte], and returns arrays with a row for each block."""
        one_bit_each = np.packbits(np.eye(8 * block_bytes + 1, 8 * block_bytes, -1, np.uint8), 1, bitorder="little")
        self._examples = function(one_bit_each)
        self._block_bytes = block_bytes
        self._words = tuple(_words(example, block_bytes) for example in self._examples)

    def __call__(self, blocks: NDArray[np.uint8]) -> list[NDArray[Any]]:
        assert blocks.shape[1:] == (self._block_bytes,)
        results = [np.empty((len(blocks), example.shape[1]), example.dtype) for example in self._examples]
        outputs = _Output.fill_array({"first": result} for result in results)
        job = _Job.fill(blocks=blocks, count=len(blocks), outputs=outputs)
        Plan([Step(jit.native(move_bits, self._block_bytes, self._words), job)])(1)
        return results

    def inverse(self) -> "BitMoves":
        """Builds the inverse, for a function that keeps every bit.

        It takes each block's outputs side by side, as bytes.
        """
        joined = np.hstack([np.ascontiguousarray(example).view(np.uint8) for example in self._examples])
        bits = np.unpackbits(joined, 1, bitorder="little")
        changes = bits[1:] != bits[0]
        assert changes.any(1).all()
        holders = changes.argmax(1)

        def undo(outputs: NDArray[np.uint8]) -> list[NDArray[Any]]:
            moved = np.unpackbits(outputs, 1, bitorder="little")[:, holders] ^ bits[0, holders]
            return [np.packbits(moved, 1, bitorder="little")]

        return BitMoves(undo, joined.shape[1])


def _word_start(word: int, block_bytes: int) -> int:
    """The last word overlaps the one before, rather than reach past the block."""
    return min(4 * word, block_bytes - 4)


def _words(example: NDArray[Any], block_bytes: int) -> tuple[_Word, ...]:
    """The example's first row came from no bit, and each other row from one."""
    bits = np.unpackbits(np.ascontiguousarray(example).view(np.uint8), 1, bitorder="little")
    changes = bits[1:] != bits[0]
    assert changes.sum(0).max() <= 1
    sources = np.where(changes.any(0), changes.argmax(0), -1).tolist()
    words = []
    for first in range(0, len(sources), 32):
        masks: dict[tuple[int, int], int] = defaultdict(int)
        for destination, source in enumerate(sources[first : first + 32]):
            if source >= 0:
                position = source - 8 * _word_start(source // 32, block_bytes)
                masks[source // 32, destination - position] |= 1 << destination
        constant = np.packbits(bits[0, first : first + 32], bitorder="little").tobytes()
        terms = tuple((*move, mask) for move, mask in masks.items())
        words.append(_Word(len(constant), terms, int.from_bytes(constant, "little")))
    return tuple(words)


class _Job(Record):
    blocks = Field(BYTES)
    count = Field()
    outputs = Field(BYTES)


class _Output(Record):
    first = Field(BYTES)


def move_bits(b: Builder, block_bytes: int, outputs: tuple[tuple[_Word, ...], ...]) -> None:
    def move_some(b: Builder, call: Call, index: Value) -> None:
        job = _Job(call.settings)
        lanes = b.target.lanes
        first = index * _BLOCKS
        count = (job.count - first).min(_BLOCKS)
        source_words = -(-block_bytes // 4)
        sources = b.stack(U32, source_words * _BLOCKS)
        blocks = job.blocks + first * block_bytes
        with b.loop(0, count) as block:
            own = blocks + block * block_bytes
            for place in range(source_words):
                (sources + block)[place * _BLOCKS] = (own + _word_start(place, block_bytes)).view(U32).load()
        for number, words in enumerate(outputs):
            results = b.stack(U32, len(words) * _BLOCKS)
            with b.loop(0, count, lanes) as block:
                for place, word in enumerate(words):
                    moved = (
                        (sources + block + source * _BLOCKS).load(lanes).shifted(left) & mask
                        for source, left, mask in word.terms
                    )
                    (results + block)[place * _BLOCKS] = reduce(
                        Value.__xor__, moved, b.constant(U32[lanes], word.flipped)
                    )
            *starts, nbytes = accumulate((word.nbytes for word in words), initial=0)
            out = _Output(job.outputs, number).first + first * nbytes
            with b.loop(0, count) as block:
                for place, (word, start) in enumerate(zip(words, starts, strict=True)):
                    narrow = Type("unsigned", 8 * word.nbytes)
                    (out + block * nbytes + start).view(narrow).store((results + block)[place * _BLOCKS].to(narrow))

    call = Call.parameter(b)
    each_row(b, call, _Job(call.settings).count.ceil_div(_BLOCKS), _BLOCKS * block_bytes // 4, move_some)
