"""Every model in Hugging Face's cache, in Ollama's store or in bitmill's own cache."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from bitmill.base import housekeeping, origins
from bitmill.base.errors import FormatError
from bitmill.checkpoints.gguf.file import part_names, whole_models
from bitmill.checkpoints.store import calibrations, model_cache, ollama, prompts
from bitmill.checkpoints.store.hub import snapshots
from bitmill.checkpoints.store.hub.names import HubName
from bitmill.checkpoints.store.hub.snapshots import repository_id

HUB, OLLAMA, OWN = "Hugging Face", "Ollama", "your files"


@dataclass(eq=False)
class CachedModel:
    name: str  # As commands take it.
    source: str
    paths: set[Path]  # Its files, with links unresolved.
    downloaded_bytes: int = 0
    is_whole: bool = True
    repository: Path | None = None  # Its folder in Hugging Face's cache.
    blobs: dict[Path, Path] = field(default_factory=dict)  # Of each file that was downloaded.
    packed: list[Path] = field(default_factory=list)  # Entries of bitmill's cache.
    calibrations: list[Path] = field(default_factory=list)  # That were stopped.

    @property
    def cached_bytes(self) -> int:
        return sum(map(housekeeping.size_of, self.packed + self.calibrations))

    @property
    def stored_prompts(self) -> list[Path]:
        return prompts.entries_of({*self.paths, *filter(None, map(origins.of, self.packed))})

    @property
    def files(self) -> list[Path]:
        if self.source == OLLAMA:
            return [path for path in ollama.layers_of(self.name).values() if path.exists()]
        own = Path(self.name)
        return sorted(self.paths or (own.iterdir() if own.is_dir() else [own]))

    @property
    def offline_name(self) -> str:
        """A name that opens it without the network."""
        if self.source != HUB:
            return self.name
        name = HubName.parse(self.name)
        if not name or not (found := snapshots.current(name) or snapshots.any_other(name)):
            raise FormatError(f"{self.name} has no weights that bitmill reads.")
        return str(found.as_it_is(name) if found.lacking or found.unsure else found.path)


def cached_models() -> list[CachedModel]:
    """The hub's own scan of its cache would leave out each repository that is damaged."""
    found = [each for repository in snapshots.cache().glob("models--*") for each in _in_repository(repository)]
    found += _of_ollama()

    def owner_of(file: Path) -> CachedModel:
        name = str(file.parent if file.suffix == ".safetensors" else file)
        owner = next((each for each in found if file in each.paths or each.name == name), None)
        if owner is None:
            found.append(owner := CachedModel(name, OWN, set(), is_whole=file.exists()))
        return owner

    # An entry whose origin cannot be read is never used again, so the cache's own pruning drops it.
    for entry in model_cache.entries():
        if file := origins.of(entry):
            owner_of(file).packed.append(entry)
    for entry in calibrations.entries():
        if file := origins.of(entry):
            owner_of(file).calibrations.append(entry)
    return sorted(found, key=lambda each: each.name.lower())


def _in_repository(repository: Path) -> Iterator[CachedModel]:
    """Each GGUF model, and then all other files, if any of them are weights or no GGUF file is."""
    by_name: dict[str, dict[Path, Path]] = defaultdict(dict)
    for snapshot in repository.resolve().glob("snapshots/*"):
        for file, blob in snapshots.downloaded_files(snapshot).items():
            by_name[file.relative_to(snapshot).as_posix()][file] = blob
    linked = {blob for files in by_name.values() for blob in files.values()}
    unfinished = {blob for blob in repository.resolve().glob("blobs/*") if blob not in linked}
    name = HubName(repository_id(repository))

    def cached_model(
        own_name: str, parts: Iterable[dict[Path, Path]], is_whole: bool, others: Iterable[Path] = ()
    ) -> CachedModel:
        blobs = {file: blob for part in parts for file, blob in part.items()}
        nbytes = sum(map(housekeeping.size_of, {*blobs.values(), *others}))
        is_whole = is_whole and all(map(Path.exists, blobs))
        return CachedModel(own_name, HUB, set(blobs), nbytes, is_whole, repository, blobs)

    models = whole_models(each for each in by_name if each.lower().endswith(".gguf"))
    for first in models:
        parts = [by_name.pop(part, {}) for part in part_names(first)]
        yield cached_model(f"{name.repository}/{first}", parts, all(parts))
    weights = [each for each in by_name if not each.endswith((".json", ".md", ".txt", ".jinja", ".gitattributes"))]
    if weights or unfinished or (by_name and not models):
        is_ours = any(each.endswith(".safetensors") and "/" not in each for each in weights)
        is_whole = bool(snapshots.current(name) or snapshots.any_other(name) if is_ours else weights)
        yield cached_model(name.repository, by_name.values(), is_whole, unfinished)


def _of_ollama() -> Iterator[CachedModel]:
    for name in ollama.downloaded():
        with contextlib.suppress(FormatError, OSError):  # Such as one that runs elsewhere.
            file = ollama.layers_of(name)["model"]
            yield CachedModel(name, OLLAMA, {file.parent.resolve() / file.name}, file.stat().st_size)
