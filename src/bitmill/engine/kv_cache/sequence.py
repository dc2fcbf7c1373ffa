"""A sequence of tokens, and the memory in which each layer keeps what it needs of them."""

import ctypes
import math
import operator
import sys
from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray

from bitmill.engine.kv_cache.page_pool import PagePool
from bitmill.engine.limits import MAX_BATCHED_TOKENS
from bitmill.graph.lowering import LayerMemory
from bitmill.kernels.attention.pages import PAGE


class Sequence:
    """One thread at a time may use it. Its pages go back to the pool when it is dropped.

    All its recurrent state is one more page. That cannot be rewound, except to the start, so a fork is its snapshot.
    """

    def __init__(self, pool: PagePool, layers: list[LayerMemory], state_bytes: int) -> None:
        self.ids: list[int] = []
        self.table_address = 0
        self.state = 0
        self.pool = pool
        self._layers = layers
        self._page_bytes = sum(layer.page_bytes for layer in layers)
        self._state_bytes = state_bytes
        self._is_torn = False  # A step has begun to change the state, and has not ended.
        self._table = np.zeros((0, len(layers)), np.int64)  # [page][layer], and 0 where there is none.
        self._pages = 0  # The rows of the table that are in use.
        self._shared_pages = 0  # Only pages before this one can have other holders.
        self._first_kept = {layer.window: 0 for layer in layers if layer.window}

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():  # By then, the modules' names may be gone.
            self.release()

    def __reduce__(self) -> str:
        raise TypeError("A sequence holds pages of this process. To copy it, use fork.")

    @property
    def reach(self) -> float:
        """The length up to which the sequence can be rewound to any position."""
        return 0 if self.is_recurrent else min(self._first_kept, default=math.inf)

    @property
    def is_recurrent(self) -> bool:
        return self._state_bytes > 0

    @property
    def pages(self) -> list[int]:
        return list(filter(None, [*self._table.ravel().tolist(), self.state]))

    def fork(self) -> "Sequence":
        """The same tokens so far. A page is copied only when one of the two writes to it."""
        twin = Sequence(self.pool, self._layers, self._state_bytes)
        self.pool.share(self.pages)
        twin.state = self.state
        twin._is_torn = self._is_torn
        twin._set_table(self._table.copy())
        twin.ids = self.ids.copy()
        twin._first_kept = self._first_kept.copy()
        twin._pages = twin._shared_pages = self._shared_pages = self._pages
        return twin

    def release(self) -> None:
        """Gives all its pages back, and so is empty again."""
        self.rewind(0)
        self.pool.give_back([self.state] if self.state else [])
        self.state = 0

    def can_rewind(self, length: int) -> bool:
        if not 0 < length <= len(self.ids):
            return length == 0
        if self._state_bytes:
            return length == len(self.ids) and not self._is_torn
        return all(_first_seen(length, window) >= first for window, first in self._first_kept.items())

    @property
    def first_pages(self) -> list[int]:
        """The first page that it still holds, for each size of sliding window."""
        return list(self._first_kept.values())

    def covers(self, prefix: "Sequence") -> bool:
        """Whether it can be rewound to every length that `prefix` can, whose tokens it starts with."""
        return all(map(operator.le, self.first_pages, prefix.first_pages)) and self.can_rewind(len(prefix.ids))

    def rewind(self, length: int) -> None:
        if not self.can_rewind(length):
            raise ValueError(f"This sequence of {len(self.ids)} tokens cannot go back to {length}.")
        del self.ids[length:]
        self._pages = min(self._pages, -(-length // PAGE))
        self._give_back(self._table[self._pages :])
        if not length:
            self._first_kept = dict.fromkeys(self._first_kept, 0)
            self._is_torn = False

    def bytes_to_grow(self, count: int) -> int:
        """The most that so many more tokens would take. A sliding layer gives pages back on the way."""
        first = len(self.ids) // PAGE
        copied = first < min(self._shared_pages, self._pages)
        pages = copied + max(-(-(len(self.ids) + count) // PAGE) - self._pages, 0)
        if not pages or not self._first_kept:
            return pages * self._page_bytes + self._state_bytes
        held = (
            min(pages, (layer.window + MAX_BATCHED_TOKENS) // PAGE + 3) if layer.window else pages
            for layer in self._layers
        )
        return sum(own * layer.page_bytes for own, layer in zip(held, self._layers, strict=True)) + self._state_bytes

    def make_room(self, count: int) -> None:
        """Gives it pages of its own for so many more tokens."""
        if self._state_bytes:
            if self._is_torn and self.ids:
                raise ValueError("A step of this sequence was interrupted. Rewind it to 0, or go on from a fork.")
            self.state = self.pool.for_writing(self.state) if self.state else self.pool.take(self._state_bytes)
            self._is_torn = True
        first = len(self.ids) // PAGE
        stop = -(-(len(self.ids) + count) // PAGE)
        for page in range(first, min(self._shared_pages, self._pages)):
            for column in range(len(self._layers)):
                self._table[page, column] = self.pool.for_writing(int(self._table[page, column]))
        self._shared_pages = min(self._shared_pages, first)
        if stop > len(self._table):
            self._set_table(np.pad(self._table, [(0, stop), (0, 0)]))
        for page in range(self._pages, stop):
            for column, layer in enumerate(self._layers):
                self._table[page, column] = self._table[page, column] or self.pool.take(layer.page_bytes)
            self._pages = page + 1

    def extend(self, ids: Iterable[int]) -> None:
        """Commits tokens, once every layer has written them.

        Sliding layers keep one page more than they need, to step back into.
        """
        self.ids += ids
        self._is_torn = False
        for window, first in self._first_kept.items():
            if (needed := _first_seen(len(self.ids), window) - 1) > first:
                self._first_kept[window] = needed
                for column in (column for column, layer in enumerate(self._layers) if layer.window == window):
                    self._give_back(self._table[first:needed, column])

    def take_pages_for(self, ids: list[int]) -> None:
        """Makes an empty sequence stand for these tokens. Its pages are then to be filled from a file."""
        self._first_kept = {window: _first_seen(len(ids), window) for window in self._first_kept}
        self._pages = -(-len(ids) // PAGE)
        self._set_table(np.zeros((self._pages, len(self._layers)), np.int64))
        for column, layer in enumerate(self._layers):
            for page in range(self._first_kept[layer.window] if layer.window else 0, self._pages):
                self._table[page, column] = self.pool.take(layer.page_bytes)
        self.state = self.pool.take(self._state_bytes) if self._state_bytes else 0
        self.ids = ids.copy()

    def block_memory(self, page: int) -> list[memoryview]:
        """One page of each layer that sees the whole context."""
        layers = zip(self._table[page].tolist(), self._layers, strict=True)
        return [_memory(address, layer.page_bytes) for address, layer in layers if not layer.window]

    def snapshot_memory(self) -> list[memoryview]:
        """All that the next token needs besides the full blocks of `block_memory`."""
        length = len(self.ids)
        pages = [
            _memory(int(self._table[page, column]), layer.page_bytes)
            for column, layer in enumerate(self._layers)
            for page in range(_first_seen(length, layer.window) if layer.window else length // PAGE, self._pages)
        ]
        return [*pages, _memory(self.state, self._state_bytes)] if self._state_bytes else pages

    def _set_table(self, table: NDArray[np.int64]) -> None:
        self._table = table
        self.table_address = table.ctypes.data

    def _give_back(self, entries: NDArray[np.int64]) -> None:
        pages = entries[entries != 0].tolist()
        entries[...] = 0
        self.pool.give_back(pages)


def _memory(address: int, nbytes: int) -> memoryview:
    return memoryview((ctypes.c_char * nbytes).from_address(address)).cast("B")


def _first_seen(position: int, window: int) -> int:
    """The first page that a token looks at."""
    return max(position - window + 1, 0) // PAGE
