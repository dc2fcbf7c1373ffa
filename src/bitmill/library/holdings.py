"""Every model in Hugging Face's cache, in Ollama's store or in bitmill's own cache."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from huggingface_hub import CachedFileInfo, CachedRepoInfo, CacheNotFound, HFCacheInfo, scan_cache_dir

from bitmill.caches import housekeeping, origins
from bitmill.calibration import journal
from bitmill.checkpoints import model_cache
from bitmill.formats import ollama
from bitmill.formats.errors import FormatError
from bitmill.formats.gguf.file import part_names, whole_models
from bitmill.formats.hub import snapshots
from bitmill.formats.hub.names import HubName

HUB, OLLAMA, OWN = "Hugging Face", "Ollama", "your files"
UNKNOWN = "earlier-releases"  # Their entries do not say what they were made from.


@dataclass(eq=False)
class Holding:
    name: str  # As commands take it.
    source: str
    paths: set[Path]  # Its files, with links unresolved.
    downloaded_bytes: int = 0
    is_whole: bool = True
    repository: CachedRepoInfo | None = None
    files: list[CachedFileInfo] = field(default_factory=list)
    packed: list[Path] = field(default_factory=list)  # Entries of bitmill's cache.
    calibrations: list[Path] = field(default_factory=list)  # That were stopped.

    @property
    def cached_bytes(self) -> int:
        return sum(map(housekeeping.size_of, self.packed + self.calibrations))


def hub_cache() -> HFCacheInfo | None:
    with contextlib.suppress(CacheNotFound):
        return scan_cache_dir(snapshots.cache())
    return None


def holdings(cache: HFCacheInfo | None) -> list[Holding]:
    repositories = [each for each in (cache.repos if cache else ()) if each.repo_type == "model"]
    partial = defaultdict[Path, int](int)
    for file in cache.incomplete_files if cache else ():
        partial[file.file_path.parents[1]] += file.size_on_disk
    found = [each for repository in repositories for each in _in_repository(repository, partial[repository.repo_path])]
    found += _of_ollama()

    def owner_of(entry: Path) -> Holding:
        file = origins.of(entry)
        name = UNKNOWN if file is None else str(file.parent if file.suffix == ".safetensors" else file)
        owner = next((each for each in found if file in each.paths or each.name == name), None)
        if owner is None:
            found.append(owner := Holding(name, OWN, set(), is_whole=file is None or file.exists()))
        return owner

    for entry in model_cache.entries():
        owner_of(entry).packed.append(entry)
    for entry in journal.entries():
        owner_of(entry).calibrations.append(entry)
    return sorted(found, key=lambda each: (each.name == UNKNOWN, each.name.lower()))


def _in_repository(repository: CachedRepoInfo, partial_bytes: int) -> Iterator[Holding]:
    """Each GGUF model, and then all other files, if any of them are weights or no GGUF file is."""
    by_name: dict[str, list[CachedFileInfo]] = defaultdict(list)
    for revision in repository.revisions:
        for file in revision.files:
            by_name[file.file_path.relative_to(revision.snapshot_path).as_posix()].append(file)

    def holding(name: str, files: list[CachedFileInfo], is_whole: bool, more_bytes: int = 0) -> Holding:
        nbytes = more_bytes + sum({file.blob_path: file.size_on_disk for file in files}.values())
        return Holding(name, HUB, {file.file_path for file in files}, nbytes, is_whole, repository, files)

    models = whole_models(name for name in by_name if name.lower().endswith(".gguf"))
    for first in models:
        parts = [by_name.pop(part, []) for part in part_names(first)]
        yield holding(f"{repository.repo_id}/{first}", [file for part in parts for file in part], all(parts))
    name = HubName(repository.repo_id)
    weights = [each for each in by_name if not each.endswith((".json", ".md", ".txt", ".jinja", ".gitattributes"))]
    if weights or partial_bytes or not models:
        is_ours = any(each.endswith(".safetensors") and "/" not in each for each in weights)
        is_whole = bool(snapshots.current(name) or snapshots.any_other(name) if is_ours else weights)
        yield holding(name.repository, [file for own in by_name.values() for file in own], is_whole, partial_bytes)


def _of_ollama() -> Iterator[Holding]:
    for name in ollama.downloaded():
        with contextlib.suppress(FormatError, OSError):  # Such as one that runs elsewhere.
            file = ollama.layers_of(name)["model"]
            yield Holding(name, OLLAMA, {file.parent.resolve() / file.name}, file.stat().st_size)
