"""Float models after plain rounding, kept for their next start."""

import contextlib
import hashlib
import shutil
from dataclasses import replace
from pathlib import Path

from bitmill.formats.errors import FormatError
from bitmill.formats.stored_tensors import StoredTensors
from bitmill.jit import cache
from bitmill.kernels import search
from bitmill.llm import recipe, stored
from bitmill.llm.checkpoint import Checkpoint, Progress
from bitmill.ops import quantize


def folder() -> Path:
    return cache.root() / "models"


def cached(quantizing: Checkpoint, bits: int | str, progress: Progress) -> Checkpoint:
    """The same tensors, from disk. A cache that is damaged, read-only or full costs only time."""
    entry = folder() / _name(quantizing, bits)

    def opened() -> Checkpoint:
        return replace(stored.from_stored(StoredTensors(entry)), source=quantizing.source)

    with contextlib.suppress(OSError, FormatError):
        return opened()
    shutil.rmtree(entry, ignore_errors=True)
    with contextlib.suppress(OSError):
        stored.save(quantizing, entry, progress)
    return opened() if entry.exists() else quantizing


def _name(source: Checkpoint, bits: int | str) -> str:
    """Changes with the model's files, and with the code that quantizes them."""
    stamps = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in source.stored.files]
    code = [Path(str(module.__file__)).read_bytes() for module in (recipe, quantize, search)]
    return f"{bits}-bit-{hashlib.sha256(repr((stamps, code)).encode()).hexdigest()[:24]}"
