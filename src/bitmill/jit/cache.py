"""Object code on disk. A fault here costs a compile and nothing else."""

import contextlib
import functools
import hashlib
import os
from pathlib import Path

import platformdirs

from bitmill.jit import housekeeping

_CHECKSUM_BYTES = 32
_MOST_BYTES = 200e6


def root() -> Path:
    """The folder of all bitmill's caches."""
    chosen = os.environ.get("BITMILL_CACHE_DIR")
    if not chosen:
        return platformdirs.user_cache_path("bitmill", appauthor=False)
    if os.path.isfile(chosen):  # noqa: PTH113 (Path.is_file raises where it may not look)
        raise ValueError(f"BITMILL_CACHE_DIR is {chosen!r}, which is a file. Name a folder, or unset it.")
    return Path(chosen).expanduser()


def folder() -> Path:
    return root() / "kernels"


def read(key: str) -> bytes | None:
    try:
        entry = (folder() / key).read_bytes()
    except OSError:
        return None
    checksum = entry[:_CHECKSUM_BYTES]
    code = entry[_CHECKSUM_BYTES:]
    if checksum != _checksum(key, code):
        return None
    housekeeping.mark_used(folder() / key)
    return code


def write(key: str, code: bytes) -> None:
    with contextlib.suppress(OSError):
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        _prune_once(folder())
        replace_file(folder() / key, _checksum(key, code) + code)


@functools.cache
def _prune_once(kernels: Path) -> None:
    housekeeping.prune(kernels, "[0-9a-f]{64}", _MOST_BYTES)


def replace_file(path: Path, content: bytes) -> None:
    """Others see the old file or the new one, and never a part."""
    partial = housekeeping.partial_beside(path)
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()
