"""Reads whole experts from the model cache's file.

Each is checked when it is first read, and again whenever the file has been touched since.
"""

import os
import weakref
from pathlib import Path

from bitmill.base import housekeeping
from bitmill.base.errors import FormatError
from bitmill.checkpoints.store.packed_file import Piece
from bitmill.engine.offload.read_queues import Read, open_uncached, queue_for


class ExpertReader:
    """The file stays open, so the cache may drop it meanwhile. After an error, it must be restarted."""

    def __init__(self, path: Path, pieces: list[Piece]) -> None:
        self.file = open_uncached(path)
        weakref.finalize(self, self.file.close)
        self._path = path
        self._pieces = pieces
        self._checked: dict[int, tuple[int, int]] = {}  # Each expert's, with the file's times of change then.
        self._queue = queue_for(self.file)
        self._held: list[Read] = []
        self._under_way: dict[int, memoryview] = {}

    def hold(self, expert: int, into: memoryview) -> None:
        """Prepares a read. It starts with the next `release`, or as soon as another one ends."""
        self._held.append(Read(expert, self._pieces[expert].start, into))

    def release(self) -> None:
        reads, self._held = self._held, []
        self._under_way |= {read.key: read.into for read in reads}
        self._queue.submit(reads)

    def collect(self, *, wait: bool) -> list[int]:
        """Returns the experts that have arrived whole."""
        if wait and not self._under_way:
            self.release()
        if not self._under_way or not (ended := self._queue.collect(wait=wait)):
            return []
        self.release()
        status = os.fstat(self.file.fileno())
        for expert, count in ended:
            self._check(expert, count, (status.st_mtime_ns, status.st_ctime_ns))
        return [expert for expert, _ in ended]

    def restart(self, *, after_fork: bool) -> None:
        """Drops all reads. A child has none of its parent's."""
        if not after_fork:
            self._queue.close()
        self._queue = queue_for(self.file)
        self._held = []
        self._under_way = {}

    def _check(self, expert: int, count: int, stamp: tuple[int, int]) -> None:
        piece = self._pieces[expert]
        content = self._under_way.pop(expert)
        if count < 0:
            raise OSError(-count, f"An expert cannot be read from {self._path}: {os.strerror(-count)}")
        if count < piece.nbytes or (self._checked.get(expert) != stamp and not piece.is_in(content)):
            housekeeping.remove(self._path)
            raise FormatError(f"{self._path} is damaged, and was dropped. Load the model again, which packs it anew.")
        self._checked[expert] = stamp
