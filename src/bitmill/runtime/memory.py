"""How much memory this process may really use."""

import contextlib
from pathlib import Path

import psutil


def require_memory(what: str, needed: int, advice: str) -> None:
    if needed > (memory := usable_memory()):
        raise MemoryError(
            f"{what} needs about {needed / 1e9:.1f} GB, and this process may use {memory / 1e9:.1f} GB. "
            f"{advice}, or use a smaller model."
        )


def usable_memory() -> int:
    limits = [psutil.virtual_memory().total]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):  # A container's.
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return int(min(limits))
