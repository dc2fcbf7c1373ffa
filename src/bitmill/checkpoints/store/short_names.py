"""The names that a model answers to besides its full one: a short one, and Ollama's spelling."""

import os
import re
from collections.abc import Iterable
from pathlib import PurePath

from bitmill.checkpoints.store import cached_models, ollama
from bitmill.checkpoints.store.hub import snapshots
from bitmill.checkpoints.store.hub.names import HubName

_GGUF_TYPE = re.compile(r"(?:ud-)?(?:[it]?q\d\w*|b?f\d\d|mxfp4\w*)(?=(?:-\d+-of-\d+)?\.gguf$)")


def named(wanted: str, names: Iterable[str]) -> str | None:
    """Returns the one of `names` that is meant, if any."""
    if wanted in (listed := list(names)):
        return wanted
    spelt = _plain(wanted)
    for matches in (
        [name for name in listed if spelt == _plain(name)],
        [name for name in listed if spelt in _shorter(name)],
    ):
        if len(matches) > 1:
            raise ValueError(f"{wanted!r:.200} may mean {' or '.join(matches)}. Give one of those names.")
        if matches:
            return matches[0]
    return None


def in_full(name: str) -> str:
    """Returns the listed name of a model on this machine. A path, or a name that is not listed, stays as it is."""
    on_hub = HubName.parse(name)
    has_owner = on_hub and "/" in on_hub.repository and not on_hub.type  # That is always Hugging Face's.
    is_downloaded = on_hub and on_hub.type != "latest" and snapshots.repository_folder(on_hub).exists()
    if has_owner or is_downloaded or os.path.lexists(name) or ollama.is_named(name):
        return name
    return named(name, (each.name for each in cached_models.cached_models() if each.is_whole)) or name


def _plain(name: str) -> str:
    return re.sub(r"^(?:ollama:|hf\.co/|huggingface\.co/)|:latest$", "", name.lower())


def _shorter(name: str) -> set[str]:
    plain = _plain(name)
    last = PurePath(plain).name
    if ollama.is_named(name):
        return {plain.partition(":")[0], last, last.partition(":")[0]}
    names = {last, last.removesuffix(".gguf")}
    if (on_hub := HubName.parse(plain)) and on_hub.path:
        repositories = {on_hub.repository, on_hub.repository.rpartition("/")[2]}
        names |= repositories | {f"{each}:{type}" for each in repositories for type in _GGUF_TYPE.findall(last)}
    return names
