"""The file of a compiled model's weights: its regions' records, and all the arrays that they point to.

    records | what each word of the records is | arrays

A pointer is stored as an offset in the file, or as a number in the library's table of functions. The library maps the
file, checks it, and turns those back into pointers in a private copy of the records' pages.
"""

import bisect
import ctypes
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitmill.runtime.plan import whole_lines
from bitmill.simd import jit
from bitmill.simd.builder import Builder
from bitmill.simd.records import CACHE_LINE, Memory
from bitmill.simd.types import BYTES, I64, U64
from bitmill.simd.values import Operand, Value

_NUMBER, _OFFSET, _FUNCTION = range(3)
_WORD = 8
_LANES = 4
_PRIMES = (0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F)


@dataclass(frozen=True)
class Image:
    nbytes: int
    checksum: int
    record_bytes: int
    roots: list[int]  # The offsets of the records that it was made from.
    functions: list[int]  # Their addresses in this process, in the order of the table.

    def relocate(self, b: Builder, start: Value, functions: Value) -> None:
        words = start.view(BYTES)
        with b.loop(0, self.record_bytes // _WORD) as index:
            kind = start[index + self.record_bytes]
            stored = start.view(I64)[index]
            with b.when(kind.eq(_OFFSET)):
                words[index] = start + stored
            with b.when(kind.eq(_FUNCTION)):
                words[index] = functions[stored]


def write(path: Path, roots: list[Memory]) -> Image:
    """Any pointer that leads to no record or array is taken for a function."""
    found = list(_reachable(roots, set()))
    records = [each for each in found if isinstance(each, Memory)]
    record_bytes = sum(whole_lines(each.bytes.nbytes) for each in records)
    words = np.zeros(record_bytes // _WORD, np.int64)
    kinds = np.zeros(len(words), np.uint8)
    arrays = _outermost(each for each in found if isinstance(each, np.ndarray))
    layout = _Layout([*(each.bytes for each in records), kinds, *arrays])
    functions: dict[int, int] = {}
    for record in records:
        first = layout.offsets[record.address] // _WORD
        own = record.bytes.view(np.int64)
        words[first : first + len(own)] = own
        for index in np.flatnonzero(np.frombuffer(record.is_pointer, bool) & (own != 0)).tolist():
            offset = layout.offset_of(address := int(own[index]))
            kinds[first + index] = _FUNCTION if offset is None else _OFFSET
            words[first + index] = functions.setdefault(address, len(functions)) if offset is None else offset
    with path.open("wb") as file:
        for array in (words.view(np.uint8), kinds, *arrays):
            file.write(array.reshape(-1).view(np.uint8).data)
            file.write(bytes(-array.nbytes % CACHE_LINE))
    content = np.memmap(path, mode="r")
    function = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)(jit.native(_checksum_of))
    offsets = [layout.offsets[each.address] for each in roots]
    return Image(len(content), function(content.ctypes.data, len(content)), record_bytes, offsets, list(functions))


def _reachable(referents: Iterable[object], seen: set[int]) -> Iterator[Memory | NDArray[Any]]:
    """Yields them in the order of their use, so that a token reads the file from its start to its end."""
    for each in referents:
        if isinstance(each, Memory | np.ndarray) and id(each) not in seen:
            seen.add(id(each))
            yield each
            yield from _reachable(each.referents if isinstance(each, Memory) else (), seen)


def _outermost(arrays: Iterable[NDArray[Any]]) -> list[NDArray[Any]]:
    """Leaves out the views of others."""
    listed = list(arrays)
    kept = set()
    stop = 0
    for array in sorted(listed, key=lambda each: (each.ctypes.data, -each.nbytes)):
        assert array.flags.c_contiguous
        if array.ctypes.data >= stop:
            kept.add(id(array))
            stop = array.ctypes.data + array.nbytes
        assert array.ctypes.data + array.nbytes <= stop
    return [array for array in listed if id(array) in kept]


class _Layout:
    """Puts arrays end to end, each on a new cache line."""

    def __init__(self, arrays: list[NDArray[Any]]) -> None:
        self.offsets: dict[int, int] = {}
        offset = 0
        for array in arrays:
            self.offsets[array.ctypes.data] = offset
            offset += whole_lines(array.nbytes)
        self._extents = sorted((array.ctypes.data, max(array.nbytes, 1)) for array in arrays)

    def offset_of(self, address: int) -> int | None:
        start, size = self._extents[bisect.bisect_left(self._extents, (address + 1, 0)) - 1]
        return self.offsets[start] + address - start if start <= address < start + size else None


def checksum(b: Builder, start: Value, nbytes: Operand) -> Value:
    """Takes whole cache lines. Its rounds are XXH64's, which need no more than any 64-bit CPU has."""

    def mixed(total: Value, word: Value) -> Value:
        total += word * _PRIMES[1]
        return (total << 31 | total >> 33) * _PRIMES[0]

    totals = [b.variable(b.constant(U64, lane)) for lane in range(_LANES)]
    with b.loop(0, nbytes, _LANES * _WORD) as offset:
        for lane, total in enumerate(totals):
            total.value = mixed(total.value, (start + offset).view(U64)[lane])
    whole = b.constant(U64, 0)
    for total in totals:
        whole = mixed(whole, total.value)
    return whole.view(I64)


def _checksum_of(b: Builder) -> None:
    b.finish(checksum(b, b.parameter(), b.parameter(I64)))
