"""Which experts are in memory. A new one takes the slot of the one that was used least of late."""

from collections import Counter
from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from bitmill.base.errors import FormatError
from bitmill.checkpoints.store.packed_file import PackedFile
from bitmill.engine.offload.read_queues import MAX_READS
from bitmill.engine.offload.reader import ExpertReader
from bitmill.engine.offload.slots import FREE, Slots

_HALF_LIFE = 64  # Tokens, after which a use counts half.
_MAX_WEIGHT = 1e30
_SLOTS_PER_READ = 6  # With more reads under way, a prompt would evict experts that are in good use.


class Residents:
    """Experts are numbered through all the layers. It has no slots until it is resized."""

    def __init__(self, file: PackedFile) -> None:
        self.pieces = [piece for pieces in file.experts.values() for piece in pieces]
        self.reader = ExpertReader(file.path, self.pieces)
        self.displacements = np.zeros(len(self.pieces), np.int64)  # From the mapped file. 0 for one that is not ready.
        self.reads: dict[int, int] = {}  # The slot of each expert that is on its way.
        self._mapped = np.frombuffer(file.content, np.uint8).ctypes.data
        sizes = Counter(piece.nbytes for piece in self.pieces)
        self._slots = {nbytes: Slots(nbytes, count) for nbytes, count in sizes.items()}
        self._uses = np.zeros(len(self.pieces))
        self._max_reads = 0
        self._weight = 1.0  # Of a use now. It grows, so that earlier uses fade.

    @property
    def min_bytes(self) -> int:
        return sum(slots.slab_bytes for slots in self._slots.values())

    def resize(self, nbytes: int) -> None:
        """Each size of expert has the same share of its experts in memory."""
        try:
            while self.reads:
                self.finish_reads(wait=True)
        except (OSError, FormatError):  # A step that needs that expert will meet its fault again.
            self.abandon_reads()
        total = sum(slots.nbytes * slots.experts for slots in self._slots.values())
        share = min(max(nbytes - self.min_bytes, 0) / total, 1)
        for slots in self._slots.values():
            slabs = 1 + int(share * slots.nbytes * slots.experts) // slots.slab_bytes
            self.displacements[slots.resize(slabs)] = 0
        count = sum(len(slots.holders) for slots in self._slots.values())
        self._max_reads = min(max(count // _SLOTS_PER_READ, 2), MAX_READS)

    def count_uses(self, first: int, uses: NDArray[np.float64], tokens_passed: float) -> None:
        """Takes the uses of the experts from `first` on."""
        self._weight *= 2 ** (tokens_passed / _HALF_LIFE)
        self._uses[first : first + len(uses)] += uses * self._weight
        if self._weight > _MAX_WEIGHT:
            self._uses /= self._weight
            self._weight = 1

    def absent(self, experts: Collection[int]) -> list[int]:
        """Returns those that are neither ready nor on their way."""
        return [expert for expert in experts if not self.displacements[expert] and expert not in self.reads]

    def prepare_reads(self, experts: list[int], kept: Collection[int]) -> None:
        """Gives slots to as many as it can, and has the reader hold their reads. None of `kept` loses its own."""
        if not experts:
            return
        worth = np.append(self._uses, -1)  # The last is that of `FREE`.
        worth[[*kept, *experts, *self.reads]] = np.inf
        for expert in experts[: max(self._max_reads - len(self.reads), 0)]:
            slots = self._slots[self.pieces[expert].nbytes]
            slot = int(worth[slots.holders].argmin())
            if worth[evicted := slots.holders[slot]] < np.inf:
                if evicted != FREE:
                    self.displacements[evicted] = 0
                slots.holders[slot] = expert
                self.reads[expert] = slot
                self.reader.hold(expert, slots[slot].content)

    def finish_reads(self, *, wait: bool) -> None:
        for expert in self.reader.collect(wait=wait):
            piece = self.pieces[expert]
            slot = self._slots[piece.nbytes][self.reads.pop(expert)]
            self.displacements[expert] = slot.address - (self._mapped + piece.start)

    def abandon_reads(self, *, after_fork: bool = False) -> None:
        """A slot is free again only once nothing can write to it."""
        self.reader.restart(after_fork=after_fork)
        self.reads.clear()
        for slots in self._slots.values():
            slots.holders[self.displacements[slots.holders] == 0] = FREE
