"""Float models after round-to-nearest, kept for their next start.

Rounding gives the same bytes every time, so the cache needs no lock: whatever cannot be read from it, because
another process is replacing or dropping it, is rounded again.
"""

import contextlib
import functools
import hashlib
import os
from dataclasses import replace
from pathlib import Path

from bitmill.checkpoints import stored
from bitmill.checkpoints.checkpoint import Checkpoint
from bitmill.formats.errors import FormatError
from bitmill.formats.lazy import LazyTensors, Tensor
from bitmill.formats.stored.tensors import StoredTensors
from bitmill.jit import cache, housekeeping
from bitmill.runtime.progress import Progress

_DEFAULT_GIGABYTES = 50
_NAMES = r"\w+-bit-(?:[0-9a-f]{12}-?){2}"


def folder() -> Path:
    return cache.root() / "models"


def most_bytes() -> float:
    text = os.environ.get("BITMILL_CACHE_GB", "").strip() or str(_DEFAULT_GIGABYTES)
    if not text.replace(".", "", 1).isdecimal():
        raise ValueError(f"BITMILL_CACHE_GB is {text!r}. Set a number of gigabytes, or unset it.")
    return float(text) * 1e9


def cached(source: Checkpoint, rounded: Checkpoint, bits: int | str, nbytes: int, progress: Progress) -> Checkpoint:
    """The tensors of `rounded`, from disk. A cache that is damaged, read-only or full costs only time."""
    model, version = _digests(source)
    entry = folder() / f"{bits}-bit-{model}-{version}"
    tensors = _opened(entry)
    if tensors is None and nbytes <= most_bytes():
        for outdated in folder().glob(f"{bits}-bit-{model}-*"):
            housekeeping.remove(outdated)
        housekeeping.prune(folder(), _NAMES, most_bytes() - nbytes)
        _write(rounded, entry, progress)
        tensors = _opened(entry)
    if tensors is None:
        return rounded

    def read(name: str) -> Tensor | list[Tensor]:
        with contextlib.suppress(OSError, FormatError):
            return tensors[name]()
        return rounded.tensors[name]()

    return replace(rounded, tensors={name: functools.partial(read, name) for name in tensors})


def _opened(entry: Path) -> LazyTensors | None:
    try:
        tensors = stored.tensors_of(StoredTensors(entry))
    except (OSError, FormatError):
        return None
    housekeeping.mark_used(entry)
    return tensors


def _write(rounded: Checkpoint, entry: Path, progress: Progress) -> None:
    staging = housekeeping.partial_beside(entry)
    try:
        with contextlib.suppress(OSError):  # Also if another start has finished first.
            staging.mkdir(parents=True)
            stored.write(stored.by_layer(rounded, progress), staging, {})
            staging.rename(entry)
    finally:
        housekeeping.remove(staging)


def _digests(source: Checkpoint) -> tuple[str, str]:
    """Of which model it is, as which code rounds it; and of the state of its files."""
    files = source.stored.files
    model = [[str(file.resolve()) for file in files], _code()]
    # Copying can keep a file's size and its time of modification, but not its time of change.
    stamps = [(status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in map(Path.stat, files)]
    return _digest(ascii(model).encode()), _digest(ascii([stamps, source.config.entries]).encode())


@functools.cache
def _code() -> str:
    """All of bitmill, so that no module that shapes a tensor can be forgotten."""
    return _digest(b"".join(map(Path.read_bytes, sorted(Path(__file__).parents[1].rglob("*.py")))))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]
