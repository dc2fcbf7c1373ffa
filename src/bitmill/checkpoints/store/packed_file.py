"""The file of an entry of the model cache: weights as the kernels take them, which a later start maps.

    origin | pieces | index | where the index starts | its checksum

It is written a layer at a time. Every byte before the index lies in a piece, which has a checksum of its own. An expert
is one piece, with its gate, up and down end to end, so that it can be read alone and past the page cache.
"""

import contextlib
import io
import mmap
import pickle
import struct
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import xxhash

from bitmill.graph.recording import Graph
from bitmill.graph.weights import Weights
from bitmill.kernels.experts.mixture import Mixture
from bitmill.kernels.matmul.packed import Packed
from bitmill.runtime.pool import get_num_threads
from bitmill.simd.records import CACHE_LINE

SECTOR = 4096  # Reads that bypass the page cache start and end on one.
_MAX_PIECE_BYTES = 32 << 20  # Of all but experts, so that threads can share the checking.
_FOOTER = struct.Struct("<QQ")


class Piece(NamedTuple):
    start: int
    nbytes: int
    checksum: int

    def is_in(self, content: memoryview) -> bool:
        return xxhash.xxh3_64_intdigest(content) == self.checksum


class _Part(NamedTuple):
    """Some `Weights`, pickled without their arrays."""

    pickled: bytes
    extents: list[tuple[int, int]]


class _Index(NamedTuple):
    graph: Graph
    parts: list[_Part]
    dense: list[Piece]
    experts: dict[str, list[Piece]]  # By their mixture's name.


class Writer:
    def __init__(self, file: BinaryIO, origin: bytes) -> None:
        self._file = file
        self._parts: list[_Part] = []
        self._dense: list[Piece] = []
        self._experts: dict[str, list[Piece]] = {}
        self._hasher = xxhash.xxh3_64()
        self._start = self._position = 0
        self._write(origin)

    def add(self, weights: Weights) -> None:
        weights.mixtures = {name: _cut_alike(mixture) for name, mixture in weights.mixtures.items()}
        views: dict[int, tuple[Any, ...]] = {}
        for name, mixture in weights.mixtures.items():
            self._experts[name] = self._write_experts(mixture, views)
        arrays: list[pickle.PickleBuffer] = []
        pickled = io.BytesIO()
        _Pickler(pickled, views, arrays).dump(weights)
        extents = []
        for array in map(pickle.PickleBuffer.raw, arrays):
            self._align(CACHE_LINE)
            extents.append((self._position, array.nbytes))
            for first in range(0, array.nbytes, _MAX_PIECE_BYTES):
                self._write(array[first : first + _MAX_PIECE_BYTES])
                if self._position - self._start >= _MAX_PIECE_BYTES:
                    self._dense.append(self._end_piece())
        self._parts.append(_Part(pickled.getvalue(), extents))

    def finish(self, graph: Graph) -> None:
        self._dense.append(self._end_piece())
        index = pickle.dumps(_Index(graph, self._parts, self._dense, self._experts))
        self._file.write(index + _FOOTER.pack(self._position, xxhash.xxh3_64_intdigest(index)))

    def _write_experts(self, mixture: Mixture, views: dict[int, tuple[Any, ...]]) -> list[Piece]:
        """Notes in `views` where each of the stacks' arrays has gone."""
        self._align(SECTOR)
        self._dense.append(self._end_piece())
        pieces = []
        for stacks in zip(*filter(None, (mixture.gate, mixture.up, mixture.down)), strict=True):
            arrays = [array for stack in stacks for array in (stack.codes, *stack.block_parameters)]
            starts = []
            for expert in range(len(stacks[0])):
                for array in arrays:
                    self._align(CACHE_LINE)
                    starts.append(self._position)
                    self._write(array[expert].reshape(-1).data)
                self._align(SECTOR)
                pieces.append(self._end_piece())
            for array, start in zip(arrays, starts, strict=False):
                views[id(array)] = (array.shape, start, (pieces[-1].nbytes, *array.strides[1:]))
        return pieces

    def _align(self, nbytes: int) -> None:
        self._write(bytes(-self._position % nbytes))

    def _write(self, content: bytes | memoryview) -> None:
        self._hasher.update(content)
        self._position += self._file.write(content)

    def _end_piece(self) -> Piece:
        piece = Piece(self._start, self._position - self._start, self._hasher.intdigest())
        self._start = self._position
        self._hasher.reset()
        return piece


def _cut_alike(mixture: Mixture) -> Mixture:
    """Each projection is one stack, or one for each expert. If they differ in that, all become the second."""
    if len({len(stacks) for stacks in (mixture.gate, mixture.up, mixture.down) if stacks}) == 1:
        return mixture

    def singles(stacks: Sequence[Packed]) -> list[Packed]:
        return [stack.matrix(index) for stack in stacks for index in range(len(stack))]

    return replace(mixture, gate=singles(mixture.gate), up=singles(mixture.up), down=singles(mixture.down))


class _Pickler(pickle.Pickler):
    def __init__(self, file: BinaryIO, views: dict[int, tuple[Any, ...]], arrays: list[pickle.PickleBuffer]) -> None:
        super().__init__(file, protocol=5, buffer_callback=arrays.append)
        self._views = views

    def persistent_id(self, obj: object) -> object:
        return self._views.get(id(obj))


class _Unpickler(pickle.Unpickler):
    def __init__(self, part: _Part, content: memoryview) -> None:
        super().__init__(io.BytesIO(part.pickled), buffers=[content[at : at + nbytes] for at, nbytes in part.extents])
        self._content = content

    def persistent_load(self, pid: Any) -> object:
        shape, start, strides = pid
        return np.ndarray(shape, np.uint8, self._content, start, strides)


@dataclass(frozen=True)
class PackedFile:
    """A file that is mapped. All but its experts have been checked, and those have not been touched."""

    path: Path
    graph: Graph
    weights: Weights
    experts: dict[str, list[Piece]]
    content: memoryview

    @staticmethod
    def open(path: Path) -> "PackedFile | None":
        """Returns None if it is missing or damaged."""
        try:
            content = _mapped(path)
            start, checksum = _FOOTER.unpack(content[-_FOOTER.size :])
        except (OSError, ValueError, struct.error):  # An empty file cannot be mapped.
            return None
        if xxhash.xxh3_64_intdigest(pickled := content[start : -_FOOTER.size]) != checksum:
            return None
        index: _Index = pickle.loads(pickled)
        if not _are_whole(content, index.dense):
            return None
        weights = Weights()
        for part in index.parts:
            weights.update(_Unpickler(part, content).load())
        return PackedFile(path, index.graph, weights, index.experts, content)

    def has_whole_experts(self) -> bool:
        return _are_whole(self.content, (piece for pieces in self.experts.values() for piece in pieces))


def _mapped(path: Path) -> memoryview:
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    with contextlib.suppress(OSError, AttributeError):  # On small pages, decode waits for address translation.
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(mapping)


def _are_whole(content: memoryview, pieces: Iterable[Piece]) -> bool:
    def check(run: list[Piece]) -> bool:
        return all(piece.is_in(content[piece.start : piece.start + piece.nbytes]) for piece in run)

    runs: dict[int, list[Piece]] = {}
    for piece in pieces:
        runs.setdefault(piece.start // _MAX_PIECE_BYTES, []).append(piece)
    with ThreadPoolExecutor(get_num_threads()) as threads:
        return all(threads.map(check, runs.values()))
