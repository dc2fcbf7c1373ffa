"""The models that Ollama has downloaded. A manifest lists a model's layers, and each is a file named by its digest."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from bitmill.base.errors import FormatError
from bitmill.base.files import read_json

PREFIX = "ollama:"
_SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")  # Where its Linux service keeps them.
_USED = ("model", "params", "system", "messages", "template", "adapter", "config")
_OPTIONAL = ("projector", "draft")  # Text does not need them.


def is_named(model: object) -> bool:
    return isinstance(model, str) and model.startswith(PREFIX)


def layers_of(model: str) -> dict[str, Path]:
    """Returns the layers of `ollama:NAME`, by kind. Its config counts as one."""
    store, manifest = _find(model.removeprefix(PREFIX))
    try:
        entries = read_json(manifest)
        listed = [(each["mediaType"].rpartition(".")[2], each["digest"]) for each in entries["layers"]]
        listed += [("config", entries["config"]["digest"])] if "config" in entries else []
        is_sound = all(re.fullmatch("sha256[:-][0-9a-f]{64}", digest) for _, digest in listed)
    except (TypeError, KeyError, AttributeError):
        is_sound = False
    if not is_sound:
        raise FormatError(f"{manifest} must list layers, each with a mediaType and a digest. Pull the model again.")
    kinds = [kind for kind, _ in listed]
    if others := [kind for kind in kinds if kind not in (*_USED, *_OPTIONAL, "license")]:
        raise FormatError(f"{model} has a layer of kind {others[0]!r:.40}, which bitmill does not apply.")
    if kinds.count("model") != 1:
        raise FormatError(f"{model} is not one GGUF file on this machine. Choose a tag that is.")
    if kinds.count("adapter") > 1:
        raise FormatError(f"{model} has several adapters, and bitmill applies one.")
    layers = {
        kind: store / "blobs" / digest.replace(":", "-") for kind, digest in listed if kind in (*_USED, *_OPTIONAL)
    }
    if missing := [path for kind, path in layers.items() if kind in _USED and not path.is_file()]:
        raise FileNotFoundError(f"{model} needs {missing[0]}, which is missing. Pull the model again.")
    return layers


def downloaded() -> list[str]:
    return [PREFIX + names[-1] for _, _, names in _manifests()]


def _stores() -> list[Path]:
    chosen = os.environ.get("OLLAMA_MODELS", "").strip()
    return [Path(chosen).expanduser()] if chosen else [Path.home() / ".ollama" / "models", _SERVICE_STORE]


def _manifests() -> Iterator[tuple[Path, Path, list[str]]]:
    """Each with its store, and its names from the longest."""
    for store in _stores():
        for manifest in sorted(store.glob("manifests/*/*/*/[!.]*")):
            host, owner, model, tag = manifest.parts[-4:]
            names = [f"{host}/{owner}/{model}:{tag}"]
            if ".ollama." in host:  # Its own registry, and its library there, go without saying.
                names += [f"{owner}/{model}:{tag}", *[f"{model}:{tag}"] * (owner == "library")]
            yield store, manifest, names


def _find(name: str) -> tuple[Path, Path]:
    """A store, and the manifest in it."""
    wanted = (name if ":" in name.rpartition("/")[2] else f"{name}:latest").lower()
    at_hand = []
    for store, manifest, names in _manifests():
        if wanted in map(str.lower, names):
            return store, manifest
        at_hand.append(names[-1])
    if not at_hand:
        places = " or ".join(map(str, _stores()))
        raise FileNotFoundError(f"Ollama has no models that can be read in {places}. Set OLLAMA_MODELS to its store.")
    raise FileNotFoundError(f"Ollama has not downloaded {name!r}. Pull it, or name one of {', '.join(at_hand):.600}.")
