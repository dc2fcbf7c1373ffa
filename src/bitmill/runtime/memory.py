"""How much memory this process may really use."""

import psutil

from bitmill.runtime import cgroups


def require_memory(what: str, needed: int, advice: str) -> None:
    if needed > (memory := usable_memory()):
        raise MemoryError(
            f"{what} needs about {needed / 1e9:.1f} GB, and this process may use {memory / 1e9:.1f} GB. "
            f"{advice}, or use a smaller model."
        )


def usable_memory() -> int:
    return int(min(psutil.virtual_memory().total, cgroups.memory_limit()))


def room_for_weights() -> int:
    """With more, the KV cache and other programs would be squeezed."""
    return usable_memory() * 4 // 5
