"""Memory for experts of one size. It comes in slabs, so that it can give way to a growing KV cache."""

import contextlib
import mmap
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

FREE = -1
_SLAB_BYTES = 32 << 20
_MIN_SLABS = 16  # That would hold all of the experts.


class Slot(NamedTuple):
    address: int
    content: memoryview


class Slots:
    def __init__(self, nbytes: int, experts: int) -> None:
        """There are so many experts of this size. A slab takes memory only as its slots are filled."""
        self.nbytes = nbytes
        self.experts = experts
        self.holders: NDArray[np.int64] = np.zeros(0, np.int64)  # The expert in each slot, or `FREE`.
        self._per_slab = max(min(_SLAB_BYTES // nbytes, experts // _MIN_SLABS), 1)
        self._slots: list[Slot] = []

    def __getitem__(self, index: int) -> Slot:
        return self._slots[index]

    @property
    def slab_bytes(self) -> int:
        return self._per_slab * self.nbytes

    def resize(self, slabs: int) -> list[int]:
        """Returns the experts that have lost their slots."""
        count = slabs * self._per_slab
        while len(self._slots) < count:
            slab = _new_slab(self.slab_bytes)
            self._slots += [Slot(each.ctypes.data, each.data) for each in slab.reshape(self._per_slab, -1)]
        del self._slots[count:]
        dropped = [expert for expert in self.holders[count:].tolist() if expert != FREE]
        self.holders = np.append(self.holders[:count], np.full(max(count - len(self.holders), 0), FREE))
        return dropped


def _new_slab(nbytes: int) -> NDArray[np.uint8]:
    pages = mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY)
    with contextlib.suppress(OSError, AttributeError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8)
