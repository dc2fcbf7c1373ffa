"""Reads that run while the caller computes, several at once and past the page cache."""

import contextlib
import ctypes
import errno
import io
import os
import platform
import queue
import struct
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, Protocol

from bitmill.base.memory import starting_thread

MAX_READS = 16  # Under way.
_THREADS = 8  # An SSD needs several requests at once to reach its speed.
# The numbers of io_setup, io_destroy, io_submit and io_getevents, which the C library does not wrap.
_SYSTEM_CALLS = {"x86_64": (206, 207, 209, 208), "aarch64": (0, 1, 2, 4)}
_REQUEST = struct.Struct("Q12xIQQq16x")  # An iocb that reads: its key, file, address, size and offset.
_EVENT = struct.Struct("Q8xq8x")  # An io_event: its key and result.


class Read(NamedTuple):
    key: int
    start: int
    into: memoryview


class ReadQueue(Protocol):
    def submit(self, reads: list[Read]) -> None: ...

    def collect(self, *, wait: bool) -> list[tuple[int, int]]:
        """Returns the key of each read that has ended, with its number of bytes, or its error's number negated."""

    def close(self) -> None:
        """Returns once nothing more will be written."""


def open_uncached(path: Path) -> io.FileIO:
    """The page cache would hold all that is read a second time, in memory that the model was not given."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # Some file systems have no direct reads.
            return io.FileIO(path, opener=lambda name, flags: os.open(name, flags | os.O_DIRECT))
    file = io.FileIO(path)
    if sys.platform == "darwin":
        import fcntl

        fcntl.fcntl(file, fcntl.F_NOCACHE, 1)
    return file


def queue_for(file: io.FileIO) -> ReadQueue:
    if sys.platform == "linux" and platform.machine() in _SYSTEM_CALLS:
        with contextlib.suppress(OSError):  # A sandbox may forbid it.
            return KernelQueue(file)
    return ThreadQueue(file)


class ThreadQueue:
    def __init__(self, file: io.FileIO) -> None:
        self._file = file
        self._threads = ThreadPoolExecutor(_THREADS, "bitmill-reader")
        self._ended: queue.SimpleQueue[tuple[int, int]] = queue.SimpleQueue()
        self._position_lock = threading.Lock()

    def submit(self, reads: list[Read]) -> None:
        with starting_thread():
            for read in reads:
                self._threads.submit(self._run, read)

    def collect(self, *, wait: bool) -> list[tuple[int, int]]:
        return [self._ended.get() for _ in range(max(self._ended.qsize(), wait))]

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _run(self, read: Read) -> None:
        try:
            self._ended.put((read.key, self._read(read.start, read.into)))
        except OSError as error:
            self._ended.put((read.key, -(error.errno or errno.EIO)))

    def _read(self, start: int, into: memoryview) -> int:
        if sys.platform != "win32":  # A child that was forked shares the file's position.
            return os.preadv(self._file.fileno(), [into], start)
        with self._position_lock:
            self._file.seek(start)
            return self._file.readinto(into) or 0


class KernelQueue:
    """Linux's asynchronous I/O. It needs no threads, which would wait for the cores that the model keeps busy."""

    def __init__(self, file: io.FileIO) -> None:
        setup, destroy, self._submit, self._get_events = _SYSTEM_CALLS[platform.machine()]
        self._file = file
        self._syscall = ctypes.CDLL(None, use_errno=True).syscall
        self._syscall.restype = ctypes.c_long
        self._syscall.argtypes = [ctypes.c_long] * 6
        self._events = ctypes.create_string_buffer(MAX_READS * _EVENT.size)
        self._no_time = ctypes.create_string_buffer(16)
        context = ctypes.c_long()
        self._call(setup, MAX_READS, ctypes.addressof(context))
        self._context = context.value
        self._destroy = weakref.finalize(
            self, _in_process, os.getpid(), self._syscall, destroy, self._context, *[0] * 4
        )

    def submit(self, reads: list[Read]) -> None:
        requests = [
            ctypes.create_string_buffer(_REQUEST.pack(key, self._file.fileno(), _address(into), into.nbytes, start))
            for key, start, into in reads
        ]
        while requests:
            addresses = (ctypes.c_long * len(requests))(*map(ctypes.addressof, requests))
            del requests[: self._call(self._submit, self._context, len(requests), ctypes.addressof(addresses))]

    def collect(self, *, wait: bool) -> list[tuple[int, int]]:
        timeout = 0 if wait else ctypes.addressof(self._no_time)
        count = self._call(self._get_events, self._context, wait, MAX_READS, ctypes.addressof(self._events), timeout)
        return list(_EVENT.iter_unpack(self._events.raw[: count * _EVENT.size]))

    def close(self) -> None:
        self._destroy()

    def _call(self, number: int, *arguments: int) -> int:
        """A call that a signal has cut short has done nothing."""
        result: int = self._syscall(number, *arguments, *[0] * (5 - len(arguments)))
        if result < 0 and (problem := ctypes.get_errno()) != errno.EINTR:
            raise OSError(problem, os.strerror(problem))
        return max(result, 0)


def _in_process(process: int, function: Callable[..., object], *arguments: int) -> None:
    """In a child that was forked, the same number may stand for a queue of its own."""
    if os.getpid() == process:
        function(*arguments)


def _address(content: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(content))
