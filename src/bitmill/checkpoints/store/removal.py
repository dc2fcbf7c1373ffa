"""Deletes what was downloaded for a model, and what bitmill made of it. A user's own files and Ollama's stay."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import DeleteCacheStrategy

from bitmill.base import housekeeping
from bitmill.base.errors import FormatError
from bitmill.checkpoints.store import ollama
from bitmill.checkpoints.store.cached_models import CachedModel, cached_models
from bitmill.checkpoints.store.hub import snapshots
from bitmill.checkpoints.store.hub.names import HubName
from bitmill.checkpoints.store.hub.snapshots import repository_id

_BOOKKEEPING = ("refs", "trees", ".no_exist")


@dataclass(frozen=True)
class Item:
    what: str
    path: Path
    nbytes: int


class Removal:
    def __init__(self, names: list[str], *, keeps_downloads: bool) -> None:
        """Deletes nothing yet."""
        everything = cached_models()
        chosen = list(dict.fromkeys(each for name in names for each in _meant_by(name, everything)))
        self.items = [
            Item(f"{each.name}, {what}", entry, housekeeping.size_of(entry))
            for each in chosen
            for what, entries in (("packed", each.packed), ("a stopped calibration", each.calibrations))
            for entry in entries
        ]
        self._entries = [item.path for item in self.items]
        for each in chosen:
            if files := each.stored_prompts:
                nbytes = sum(map(housekeeping.size_of, files))
                self.items.append(Item(f"{each.name}, stored prompts", files[0].parent, nbytes))
                self._entries += files
        self._downloads: set[Path] = set()  # Links and blobs.
        self._emptied: list[Path] = []  # Repositories of which no download stays.
        if not keeps_downloads:
            self._add_downloads(chosen, [each for each in everything if each not in chosen])
        if not self.items:
            raise ValueError(f"bitmill's cache has nothing of {', '.join(names)}, and it deletes no other files of it.")

    @property
    def deletes_downloads(self) -> bool:
        return bool(self._downloads)

    def run(self) -> None:
        blobs = frozenset(path for path in self._downloads if path.parent.name == "blobs")
        none = frozenset[Path]()
        # The hub's client knows which blobs other repositories share.
        DeleteCacheStrategy(
            0, blobs, none, none, none, frozenset(self._downloads - blobs), snapshots.cache().resolve()
        ).execute()
        for entry in [*self._entries, *(each / name for each in self._emptied for name in _BOOKKEEPING)]:
            housekeeping.remove(entry)
        for repository in self._emptied:
            for folder, _, _ in os.walk(repository, topdown=False):
                with contextlib.suppress(OSError):  # It holds a file of the user's own.
                    Path(folder).rmdir()
        if left := [path for path in [*self._downloads, *self._entries] if os.path.lexists(path)]:
            raise OSError(f"{left[0]} could not be deleted. Check its permissions, and that no program has it open.")

    @property
    def folders_left(self) -> list[Path]:
        """After `run`, lists the folders that stayed because they hold files which were not downloaded."""
        return list(filter(Path.exists, self._emptied))

    def _add_downloads(self, chosen: list[CachedModel], kept: list[CachedModel]) -> None:
        for repository in dict.fromkeys(each.repository for each in chosen if each.repository):
            own = [each for each in chosen if each.repository == repository]
            blobs = {file: blob for each in own for file, blob in each.blobs.items()}
            what = f"{repository_id(repository)}, downloaded"
            if staying := [each for each in kept if each.repository == repository]:
                self._downloads |= {*blobs, *blobs.values()} - {
                    blob for each in staying for blob in each.blobs.values()
                }
                self.items += [Item(what, file, housekeeping.size_of(blob)) for file, blob in blobs.items()]
            else:
                files = (
                    file
                    for each in repository.resolve().glob("snapshots/*")
                    for file in snapshots.downloaded_files(each)
                )
                self._downloads |= {*files, *repository.resolve().glob("blobs/*")}
                self._emptied.append(repository)
                self.items.append(Item(what, repository, sum(each.downloaded_bytes for each in own)))


def _meant_by(text: str, everything: list[CachedModel]) -> list[CachedModel]:
    """A repository's name means all of it."""
    names = {text, str(Path(text).expanduser().resolve()), f"{text}:latest" if ollama.is_named(text) else text}
    found = [each for each in everything if each.name in names]
    if not os.path.exists(text) and (name := HubName.parse(text)):  # noqa: PTH110 (Path.exists raises on a long name)
        own = [each for each in everything if each.repository and repository_id(each.repository) == name.repository]
        if name.revision or (name.path and not (name.file or "").lower().endswith(".gguf")):
            raise ValueError(f"Only a whole repository or a GGUF file can be removed. Name {name.repository}.")
        found += _of_type(name, own) if name.type else [each for each in own if _is_file(each, name)]
    if not found:
        raise FileNotFoundError(f"Nothing of {text!r} is downloaded or cached. `bitmill list` shows what is.")
    return found


def _is_file(cached_model: CachedModel, name: HubName) -> bool:
    return not name.file or cached_model.name == f"{name.repository}/{name.file}"


def _of_type(name: HubName, own: list[CachedModel]) -> list[CachedModel]:
    files = {each.name.removeprefix(f"{name.repository}/"): each for each in own}
    with contextlib.suppress(FormatError):
        return [files[name.gguf_among(dict.fromkeys(files, 0))]]
    return []
