"""Deletes what was downloaded for a model, and what bitmill made of it. A user's own files and Ollama's stay."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import DeleteCacheStrategy, HFCacheInfo

from bitmill.caches import housekeeping
from bitmill.formats import ollama
from bitmill.formats.errors import FormatError
from bitmill.formats.hub.names import HubName
from bitmill.library.holdings import Holding, holdings, hub_cache


@dataclass(frozen=True)
class Item:
    what: str
    path: Path
    nbytes: int


class Removal:
    def __init__(self, names: list[str], *, keeps_downloads: bool) -> None:
        """Deletes nothing yet."""
        cache = hub_cache()
        everything = holdings(cache)
        chosen = list(dict.fromkeys(each for name in names for each in _meant_by(name, everything)))
        self.items = [
            Item(f"{each.name}, {what}", entry, housekeeping.size_of(entry))
            for each in chosen
            for what, entries in (("packed", each.packed), ("a stopped calibration", each.calibrations))
            for entry in entries
        ]
        self._entries = [item.path for item in self.items]
        self._strategies: list[DeleteCacheStrategy] = []
        if cache and not keeps_downloads:
            self._add_downloads(cache, chosen, [each for each in everything if each not in chosen])
        if not self.items:
            raise ValueError(f"bitmill's cache has nothing of {', '.join(names)}, and it deletes no other files of it.")

    @property
    def deletes_downloads(self) -> bool:
        return bool(self._strategies)

    def run(self) -> None:
        for strategy in self._strategies:
            strategy.execute()
        for entry in self._entries:
            housekeeping.remove(entry)
        if left := [item.path for item in self.items if os.path.lexists(item.path)]:
            raise OSError(f"{left[0]} could not be deleted. Check its permissions, and that no program has it open.")

    def _add_downloads(self, cache: HFCacheInfo, chosen: list[Holding], kept: list[Holding]) -> None:
        for repository in dict.fromkeys(each.repository for each in chosen if each.repository):
            own = [each for each in chosen if each.repository is repository]
            files = [file for each in own for file in each.files]
            self._strategies.append(cache.delete_files(*files))  # Not by commits, which a fork may share.
            if any(each.repository is repository for each in kept):
                self.items += [Item(f"{repository.repo_id}, downloaded", f.file_path, f.size_on_disk) for f in files]
            else:
                self._entries.append(repository.repo_path)
                nbytes = sum(each.downloaded_bytes for each in own)
                self.items.append(Item(f"{repository.repo_id}, downloaded", repository.repo_path, nbytes))


def _meant_by(text: str, everything: list[Holding]) -> list[Holding]:
    """A repository's name means all of it."""
    spellings = {text, str(Path(text).expanduser().resolve()), f"{text}:latest" if ollama.is_named(text) else text}
    found = [each for each in everything if each.name in spellings]
    if not os.path.exists(text) and (name := HubName.parse(text)):  # noqa: PTH110 (Path.exists raises on a long name)
        own = [each for each in everything if each.repository and each.repository.repo_id == name.repository]
        if name.revision or (name.path and not (name.file or "").lower().endswith(".gguf")):
            raise ValueError(f"Only a whole repository or a GGUF file can be removed. Name {name.repository}.")
        found += _of_type(name, own) if name.type else [each for each in own if _is_file(each, name)]
    if not found:
        raise FileNotFoundError(f"Nothing of {text!r} is downloaded or cached. `bitmill list` shows what is.")
    return found


def _is_file(holding: Holding, name: HubName) -> bool:
    return not name.file or holding.name == f"{name.repository}/{name.file}"


def _of_type(name: HubName, own: list[Holding]) -> list[Holding]:
    files = {each.name.removeprefix(f"{name.repository}/"): each for each in own}
    with contextlib.suppress(FormatError):
        return [files[name.gguf_among(dict.fromkeys(files, 0))]]
    return []
