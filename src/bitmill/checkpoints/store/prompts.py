"""Where the cache keeps the files of the prompt cache. Each name starts with a digest of its model's origin."""

from collections.abc import Iterable
from pathlib import Path

from bitmill.base import caches, housekeeping, origins

NAME_LENGTH = 40
NAMES = f"[0-9a-f]{{{NAME_LENGTH}}}"


def folder() -> Path:
    return caches.root() / "prompts"


def prefix_of(files: Iterable[Path]) -> str:
    return caches.digest(origins.line(files))


def entries_of(files: Iterable[Path]) -> list[Path]:
    """Returns those of every model whose origin is one of these files."""
    prefixes = tuple(prefix_of([file]) for file in files)
    return [entry for entry in housekeeping.named(folder(), NAMES) if entry.name.startswith(prefixes)]
