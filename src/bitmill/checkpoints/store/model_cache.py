"""Models as the kernels take them, rounded and packed. A later start maps one, and copies nothing.

An entry is one `packed_file`. Packing gives the same bytes every time, so the cache needs no lock. What is missing or
damaged is packed again.
"""

import errno
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from bitmill.base import atomic, caches, housekeeping, origins
from bitmill.base.config import Config
from bitmill.checkpoints.checkpoint import Checkpoint
from bitmill.checkpoints.recipe import ENCODER_BITS, UNQUANTIZED
from bitmill.checkpoints.store.packed_file import PackedFile, Writer
from bitmill.graph.recording import Graph
from bitmill.graph.weights import Weights
from bitmill.simd import targets

_DEFAULT_GIGABYTES = 50
_NAMES = r"\w+-bit-(?:[0-9a-f]{12}-?){2}"
_HUGE_PAGE = 2 << 20
_MAX_SPARE_BYTES = 10e9  # A cache must not fill the disk. It leaves as much free as it takes, up to this.


def folder() -> Path:
    return caches.root() / "models"


def entries() -> list[Path]:
    return housekeeping.named(folder(), _NAMES)


def max_bytes() -> float:
    text = os.environ.get("BITMILL_CACHE_GB", "").strip() or str(_DEFAULT_GIGABYTES)
    if not text.replace(".", "", 1).isdecimal():
        raise ValueError(f"BITMILL_CACHE_GB is {text!r}. Set a number of gigabytes, or unset it.")
    return float(text) * 1e9


class CacheEntry:
    def __init__(self, bits: int | str, kernel: str, files: list[Path], identity: object, version: object) -> None:
        """It is listed with the model in `files`. It replaces any of its `identity` and another `version`."""
        tuning = targets.current().tuning
        choice = (tuning.lut_widths, tuning.short_sums, tuning.winograd) if kernel == "auto" else kernel
        self._stem = f"{bits}-bit-{caches.digest([identity, choice, caches.code_digest()])}"
        self.name = f"{self._stem}-{caches.digest(version)}"
        self._path = folder() / self.name
        self._max_bytes = max_bytes()
        self._origin = origins.line(files)

    @staticmethod
    def of(source: Checkpoint, bits: int | str, kernel: str, drafter: Checkpoint | None = None) -> "CacheEntry":
        """With a `drafter`, the entry is that one's, and is listed with its target."""
        files = source.stored.files
        own_files = [*files, *source.adapter_files, *(drafter.stored.files if drafter else ())]
        stamps = caches.stamps([*source.files, *(drafter.files if drafter else ())])
        # A float model is rounded by what it makes of a sample, in its template.
        template = None if source.is_quantized else source.text.tokenizer_config.entries
        identity = [_resolved(own_files), source.predicts]
        return CacheEntry(bits, kernel, files, identity, [stamps, source.config.entries, template])

    @staticmethod
    def of_tower(files: list[Path], settings: Config, bits: int | str | None) -> "CacheEntry":
        width = UNQUANTIZED if bits == UNQUANTIZED else ENCODER_BITS
        return CacheEntry(width, "auto", files, [_resolved(files), "tower"], [caches.stamps(files), settings.entries])

    def read(self) -> PackedFile | None:
        if found := PackedFile.open(self._path):
            housekeeping.mark_used(self._path)
        return found

    def write(self, graph: Graph, parts: Iterable[Weights], estimated_bytes: int) -> None:
        """Holds one part at a time. Raises OSError if the cache cannot take the model, mostly before any work."""
        size = f"{estimated_bytes / 1e9:.1f} GB"
        if estimated_bytes > self._max_bytes:
            raise OSError(errno.EFBIG, f"Its {size} are over BITMILL_CACHE_GB, which is {self._max_bytes / 1e9:g}")
        for outdated in folder().glob(f"{self._stem}-*"):
            housekeeping.remove(outdated)
        housekeeping.prune(folder(), _NAMES, self._max_bytes - estimated_bytes)
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        if estimated_bytes + min(estimated_bytes, _MAX_SPARE_BYTES) > shutil.disk_usage(folder()).free:
            raise OSError(errno.ENOSPC, f"Its {size} would leave too little free on the disk of {folder()}")
        with atomic.replacing(self._path, durable=False) as partial, partial.open("wb", 8 * _HUGE_PAGE) as file:
            writer = Writer(file, self._origin)
            for part in parts:
                writer.add(part)
                del part  # Before the next is packed.
            writer.finish(graph)


def _resolved(files: list[Path]) -> list[str]:
    return [str(file.resolve()) for file in files]
