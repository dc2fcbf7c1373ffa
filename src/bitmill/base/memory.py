"""How much memory this process may really use."""

import ctypes
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from bitmill.base import cgroups

_MAX_RESERVE = 512 << 20
_M_ARENA_MAX = -8


def require_memory(what: str, needed: int, advice: str) -> None:
    if needed > (memory := usable_memory()):
        raise MemoryError(
            f"{what} needs about {needed / 1e9:.1f} GB, and this process may use {memory / 1e9:.1f} GB. "
            f"{advice}, or use a smaller model."
        )


def usable_memory() -> int:
    return int(min(psutil.virtual_memory().total, cgroups.memory_limit()))


def room_for_weights() -> int:
    """Returns the bytes that weights may take. With more, the KV cache and other programs would be squeezed."""
    return usable_memory() * 4 // 5


def available_memory() -> int:
    """Returns the bytes that this process could take now, with no other program swapped out."""
    return int(min(psutil.virtual_memory().available, cgroups.memory_limit()))


def shortage() -> int:
    """Returns how many bytes this process should free, so that it and other programs keep a reserve."""
    process = psutil.Process()
    own = process.memory_info()
    free = min(psutil.virtual_memory().available, cgroups.memory_limit() - own.rss)
    if hasattr(process, "rlimit") and (limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
        free = min(free, limit - own.vms)
    return int(max(min(usable_memory() // 20, _MAX_RESERVE) - free, 0))


def give_back() -> None:
    """Returns what has been freed to the system. glibc would keep it for later."""
    gc.collect()
    _call_glibc("malloc_trim", 0)


def use_one_heap() -> None:
    """glibc gives each thread a heap of its own, of which `give_back` can return only a part."""
    _call_glibc("mallopt", _M_ARENA_MAX, 1)


def _call_glibc(name: str, *arguments: int) -> None:
    if sys.platform == "linux" and (function := getattr(ctypes.CDLL(None), name, None)):
        function(*arguments)


@contextmanager
def starting_thread() -> Iterator[None]:
    """Python raises RuntimeError where there is no memory for a thread's stack. Callers can act on a MemoryError."""
    try:
        yield
    except RuntimeError as error:
        raise MemoryError(f"There is no room for another thread: {error}.") from error
