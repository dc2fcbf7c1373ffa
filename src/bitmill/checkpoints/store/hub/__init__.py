"""Finds a model: on disk, in Ollama's store, in the Hugging Face cache, or on the hub."""

import os
from pathlib import Path

from bitmill.checkpoints.store import ollama
from bitmill.checkpoints.store.hub import snapshots
from bitmill.checkpoints.store.hub.download import Announce, Unreachable, Vet, download
from bitmill.checkpoints.store.hub.names import HubName


def locate(
    model: str | os.PathLike[str],
    revision: str | None = None,
    vet: Vet = lambda settings: None,
    announce: Announce = lambda planned: None,
) -> Path:
    """A path that exists. A complete download is used as it is, without the network.

    `vet` sees a model's config.json, or a GGUF file's first keys, and may refuse it before its weights are fetched.
    So may `announce`, which then sees their size.
    """
    text = os.fspath(model)
    path = ollama.layers_of(text)["model"] if ollama.is_named(model) else Path(text).expanduser()
    if text and os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a long name)
        if revision is not None:
            raise ValueError(f"{text} is on disk, and only a Hugging Face name takes a revision. Leave it out.")
        return snapshots.within_entry(path)
    if not isinstance(model, str) or not (name := HubName.parse(text, revision)):
        raise FileNotFoundError(
            f"There is no file or folder {text!r}, and it is not a Hugging Face name like owner/model."
        )
    cached = snapshots.current(name)
    if cached and not cached.lacking and not cached.unsure:
        return cached.path
    try:
        return download(name, cached.commit if cached else None, vet, announce)
    except Unreachable as error:
        if not (cached := cached or snapshots.any_other(name)):
            raise FileNotFoundError(
                f"There is no folder {text!r}, and Hugging Face did not provide such a model ({error}). {error.advice}"
            ) from None
        return cached.as_it_is(name)


def locate_adapter(adapter: str | os.PathLike[str]) -> Path:
    """An adapter on the hub is looked for in the cache first."""
    if (path := Path(adapter).expanduser()).exists() or not (name := HubName.parse(os.fspath(adapter))):
        if not path.exists():
            raise FileNotFoundError(f"There is no adapter {str(path)!r}, and it is not a name like owner/adapter.")
        return path
    if name.type or name.file:
        return locate(os.fspath(adapter))
    try:
        return snapshots.adapter_of(name) or download(name, None, lambda settings: None, as_adapter=True)
    except Unreachable as error:
        raise FileNotFoundError(f"Hugging Face did not provide {adapter} ({error}). {error.advice}") from None
