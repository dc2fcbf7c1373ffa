"""The memory of the KV cache: pages that sequences share by count of references. A page goes by its address."""

import ctypes
import threading
from collections import defaultdict, deque
from collections.abc import Iterable

from bitmill.simd.records import aligned_bytes

_SLAB_BYTES = 8 << 20


class PagePool:
    """The pool grows a slab at a time. Pages are not cleared: attention reads nothing that was not written."""

    def __init__(self) -> None:
        self._slabs: dict[range, object] = {}  # By their pages.
        self._sizes: dict[int, int] = {}
        self._references: dict[int, int] = {}
        self._free: dict[int, list[int]] = defaultdict(list)  # By size.
        self._given_back: deque[int] = deque()
        self._used_bytes = 0
        self._lock = threading.Lock()

    @property
    def used_bytes(self) -> int:
        with self._lock:
            self._collect()
            return self._used_bytes

    @property
    def held_bytes(self) -> int:
        with self._lock:
            return sum(len(pages) * pages.step for pages in self._slabs)

    def take(self, nbytes: int) -> int:
        with self._lock:
            self._collect()
            return self._take(nbytes)

    def share(self, pages: Iterable[int]) -> None:
        with self._lock:
            for page in pages:
                self._references[page] += 1

    def for_writing(self, page: int) -> int:
        """The page itself if it has one holder, or else a copy in its place."""
        with self._lock:
            self._collect()
            if self._references[page] == 1:
                return page
            copy = self._take(self._sizes[page])
            ctypes.memmove(copy, page, self._sizes[page])
            self._references[page] -= 1
            return copy

    def give_back(self, pages: Iterable[int]) -> None:
        """Takes no lock, because the garbage collector may call it while this thread holds it."""
        self._given_back.extend(pages)

    def bytes_of(self, pages: Iterable[int]) -> int:
        return sum(map(self._sizes.__getitem__, set(pages)))

    def trim(self) -> None:
        """Returns to the system each slab that has no page in use."""
        with self._lock:
            self._collect()
            for pages in [pages for pages in self._slabs if self._references.keys().isdisjoint(pages)]:
                del self._slabs[pages]
                for page in pages:
                    del self._sizes[page]
            for free in self._free.values():
                free[:] = filter(self._sizes.__contains__, free)

    def _take(self, nbytes: int) -> int:
        free = self._free[nbytes]
        if not free:
            slab = aligned_bytes(max(_SLAB_BYTES // nbytes, 1) * nbytes)
            pages = range(slab.ctypes.data, slab.ctypes.data + slab.nbytes, nbytes)
            self._slabs[pages] = slab
            self._sizes |= dict.fromkeys(pages, nbytes)
            free += reversed(pages)
        page = free.pop()
        self._references[page] = 1
        self._used_bytes += nbytes
        return page

    def _collect(self) -> None:
        while self._given_back:
            page = self._given_back.popleft()
            self._references[page] -= 1
            if not self._references[page]:
                del self._references[page]
                self._used_bytes -= self._sizes[page]
                self._free[self._sizes[page]].append(page)
