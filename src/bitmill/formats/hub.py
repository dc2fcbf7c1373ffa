"""Finds a model: on disk, in the Hugging Face cache, or on the hub."""

import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

from bitmill.formats.errors import FormatError
from bitmill.formats.gguf import part_names
from bitmill.formats.safetensors import shards

_WANTED = ["*.json", "*.safetensors", "*.jinja"]
_SETTINGS = ["config.json", "tokenizer.json", "tokenizer_config.json"]
_UNWANTED = ["*/*", "consolidated*"]  # Further copies of the weights.
# owner/model, and perhaps one of its files.
_HUB_NAME = re.compile(
    r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:/((?:\w[\w.+-]*/)*\w[\w.+-]*\.(?:gguf|safetensors|onnx)))?", re.ASCII
)


def locate(model: str | os.PathLike[str]) -> Path:
    """A path that exists. A complete download is used as it is, without the network."""
    name = os.fspath(model)
    if name and (path := Path(name).expanduser()).exists():
        return path
    names_a_local_file = name.count("/") < 2 and name.endswith((".gguf", ".safetensors", ".onnx"))
    if not isinstance(model, str) or names_a_local_file or not (match := _HUB_NAME.fullmatch(name)):
        raise FileNotFoundError(
            f"There is no file or folder {name!r}, and it is not a Hugging Face name like owner/model."
        )
    repository, file = match.groups()

    if (cached := _already_downloaded(repository, file)) is not None:
        return cached

    from huggingface_hub import errors

    try:
        return _download(repository, file)
    except errors.GatedRepoError:
        raise PermissionError(
            f"{name} is gated. Accept its terms on its Hugging Face page, then run `hf auth login`."
        ) from None
    except errors.RepositoryNotFoundError:
        raise FileNotFoundError(
            f"There is no folder or Hugging Face model {name!r}. "
            "Check the spelling; if it is private, run `hf auth login`."
        ) from None
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise FileNotFoundError(
            f"There is no folder {name!r}, and Hugging Face did not provide such a model ({cause}). "
            "Check the spelling and the connection."
        ) from None


def _already_downloaded(repository: str, file: str | None) -> Path | None:
    """Looks in the cache itself, because importing the hub's client takes half a second."""
    from huggingface_hub.constants import HF_HUB_CACHE

    entry = Path(HF_HUB_CACHE, "--".join(["models", *repository.split("/")]))
    with contextlib.suppress(OSError, FormatError):
        folder = entry / "snapshots" / (entry / "refs" / "main").read_text().strip()
        needed: Sequence[str | Path] = (
            part_names(file) if file and file.endswith(".gguf") else [file or shards(folder)[0], *_SETTINGS]
        )
        if all((folder / name).is_file() for name in needed):
            return folder / (file or "")
    return None


def _download(repository: str, file: str | None) -> Path:
    from huggingface_hub import hf_hub_download, snapshot_download

    if file and file.endswith(".gguf"):
        parts = [hf_hub_download(repository, part) for part in part_names(file)]
        return Path(parts[0])
    wanted, unwanted = ([f"{file}*", "*.json", "*.jinja"], []) if file else (_WANTED, _UNWANTED)
    folder = Path(snapshot_download(repository, allow_patterns=wanted, ignore_patterns=unwanted))
    if file and not (folder / file).is_file():
        raise FileNotFoundError(f"{repository} has no file {file}.")
    if not file and not any(folder.glob("*.safetensors*")):
        raise FormatError(
            f"{repository} has no safetensors weights. If it has GGUF files, name one: {repository}/FILE.gguf."
        )
    return folder / (file or "")
