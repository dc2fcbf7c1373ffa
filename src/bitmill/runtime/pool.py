"""The process's one thread pool.

Workers are native threads that run only generated code and never take the GIL. They are started,
put to sleep and woken through CPython's portable thread functions.
"""

import ctypes
import functools
import operator
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from bitmill.runtime import topology, workers
from bitmill.runtime.calls import Executor
from bitmill.runtime.workers import MAX_THREADS, Counter, Pool, Team, Worker
from bitmill.simd import jit
from bitmill.simd.records import Memory, Record

MAX_DECODE_ROWS = 8  # With more, arithmetic and not memory sets the pace.


def _python_function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


_allocate_lock = _python_function("PyThread_allocate_lock", ctypes.c_void_p)
_acquire = _python_function("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
_release = _python_function("PyThread_release_lock", None, ctypes.c_void_p)
_start_thread = _python_function("PyThread_start_new_thread", ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p)
keep_forever = _python_function("Py_IncRef", None, ctypes.py_object)


def function_address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def yield_core() -> int:
    """The address of the system's function that lets another thread run."""
    if sys.platform == "win32":
        return function_address(ctypes.windll.kernel32.SwitchToThread)
    return function_address(ctypes.CDLL(None).sched_yield)


def _held_lock() -> int:
    lock = int(_allocate_lock())
    _acquire(lock, 0)
    return lock


def _write(memory: Memory, record: type[Record], index: int = 0, /, **values: int) -> None:
    for name, value in values.items():
        memory.bytes.view("i8")[(index * record.size() + record.fields[name].offset) // 8] = value


class _Threads:
    def __init__(self) -> None:
        self.topology = topology.host()
        self._workers = Memory(bytes(Worker.size() * MAX_THREADS), [])
        self._pool = Pool.fill(
            workers=self._workers,
            counters=Memory(bytes(Counter.size() * topology.MAX_NODES), []),
            caller_lock=_held_lock(),
            acquire=function_address(_acquire),
            release=function_address(_release),
            yield_core=yield_core(),
        )
        self._executors: dict[int, Memory] = {}
        self._started = 0
        keep_forever(self)  # Workers outlive the interpreter's clean-up.

    def executor(self, threads: int) -> int:
        if threads not in self._executors:
            while self._started < threads - 1:
                if not self._start_worker():
                    raise OSError(f"The system refused to start {threads} threads. Set fewer.")
            nodes = len(self.topology.nodes)
            nodes = nodes if nodes and threads % nodes == 0 else 1
            self._executors[threads] = Executor.fill(
                parallel_for=jit.native(workers.parallel_for),
                context=Team.fill(pool=self._pool, threads=threads, nodes=nodes),
                threads=threads,
                further_nodes=nodes - 1,
                prefetch_hint=self._pool.address + Pool.fields["prefetch_hint"].offset,
            )
        return self._executors[threads].address

    def _start_worker(self) -> bool:
        index = self._started
        nodes = self.topology.nodes
        work = jit.native(workers.work)
        _write(self._workers, Worker, index, pool=self._pool.address, index=index, lock=_held_lock())
        with topology.running_on(nodes[(index + 1) % len(nodes)] if nodes else ()):
            has_started: bool = _start_thread(work, self._workers.address + index * Worker.size()) != -1
        self._started += has_started
        return has_started


class _Own(threading.local):
    executor = 0


_own = _Own()
_ALONE = Executor.fill(threads=1)
_lock = threading.RLock()
_count: int | None = None  # If it was chosen.
_threads: _Threads | None = None
_executors = [0, 0]  # For decode, and for prefill.


def set_num_threads(n: int) -> None:
    """Sets how many threads every call uses, its own included. Results do not depend on it."""
    global _count
    if isinstance(n, bool) or not hasattr(n, "__index__"):
        raise TypeError(f"The number of threads must be an integer, not {n!r}.")
    if not 1 <= n <= MAX_THREADS:
        raise ValueError(f"The number of threads must be from 1 to {MAX_THREADS}, not {n}.")
    with _lock:
        _count = operator.index(n)
        _forget_counts()


def get_num_threads() -> int:
    """What `set_num_threads` set; else BITMILL_NUM_THREADS; else the cores that this process may use."""
    return _chosen_count() or min(machine().prefill_threads, MAX_THREADS)


@functools.cache
def decode_threads() -> list[int]:
    """Returns the numbers of threads that may be the fastest for a few rows. Calls take the first unless told."""
    chosen = _chosen_count()
    return [chosen] if chosen else [min(count, MAX_THREADS) for count in machine().decode_threads]


def machine() -> topology.Topology:
    """The topology, as it was when the workers started."""
    return _threads.topology if _threads else topology.host()


def _chosen_count() -> int | None:
    text = os.environ.get("BITMILL_NUM_THREADS", "").strip()
    if _count is not None or not text:
        return _count
    if not (text.isdecimal() and 1 <= int(text) <= MAX_THREADS):
        raise ValueError(f"BITMILL_NUM_THREADS is {text!r}. Set a whole number from 1 to {MAX_THREADS}, or unset it.")
    return int(text)


@contextmanager
def alone() -> Iterator[None]:
    """This thread's calls take no workers. For callers that have work for a thread on every core."""
    before = _own.executor
    _own.executor = _ALONE.address
    try:
        yield
    finally:
        _own.executor = before


def call_on(executor: int, layer: Callable[..., Any], *arrays: Any) -> Any:
    """Makes a call with this `Executor`, such as a host's, in place of the usual one."""
    before = _own.executor
    _own.executor = executor
    try:
        return layer(*arrays)
    finally:
        _own.executor = before


def executor(rows: int) -> int:
    """The address of the `Executor` for a call on so many rows."""
    is_prefill = rows > MAX_DECODE_ROWS
    if address := _own.executor or _executors[is_prefill]:
        return address
    with _lock:
        _executors[is_prefill] = executor_of(get_num_threads() if is_prefill else decode_threads()[0])
        return _executors[is_prefill]


def executor_of(threads: int) -> int:
    """The address of an `Executor` with so many of the pool's threads. Workers start on first use."""
    global _threads
    with _lock:
        _threads = _threads or _Threads()
        return _threads.executor(threads)


def _forget_counts() -> None:
    _executors[:] = [0, 0]
    decode_threads.cache_clear()


def _forget_parents_workers() -> None:
    global _lock, _threads
    _lock = threading.RLock()
    _threads = None
    _forget_counts()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents_workers)
