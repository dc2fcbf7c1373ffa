"""Finds a model: on disk, in the Hugging Face cache, or on the hub."""

import contextlib
import os
import re
from pathlib import Path

from bitmill.formats.errors import FormatError
from bitmill.formats.gguf import part_names
from bitmill.formats.safetensors import shards

_WANTED = ["*.json", "*.safetensors", "*.jinja"]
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

    from huggingface_hub import errors, hf_hub_download, snapshot_download  # Slow to import.

    def fetch(offline: bool) -> Path:
        if file and file.endswith(".gguf"):
            parts = [hf_hub_download(repository, part, local_files_only=offline) for part in part_names(file)]
            return Path(parts[0])
        wanted, unwanted = ([f"{file}*", "*.json", "*.jinja"], []) if file else (_WANTED, _UNWANTED)
        folder = Path(
            snapshot_download(repository, allow_patterns=wanted, ignore_patterns=unwanted, local_files_only=offline)
        )
        if file and not (folder / file).is_file():
            raise FileNotFoundError(f"{repository} has no file {file}.")
        if not file and not any(folder.glob("*.safetensors*")):
            raise FormatError(
                f"{repository} has no safetensors weights. If it has GGUF files, name one: {repository}/FILE.gguf."
            )
        return folder / (file or "")

    with contextlib.suppress(OSError, FormatError):
        if (cached := fetch(offline=True)).is_file() or (shards(cached) and (cached / "config.json").exists()):
            return cached
    try:
        return fetch(offline=False)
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
