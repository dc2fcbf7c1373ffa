"""Finds a model: on disk, in the Hugging Face cache, or on the hub."""

import contextlib
import os
import re
from pathlib import Path

from bitmill.formats.errors import FormatError
from bitmill.formats.safetensors import shards

_WANTED = ["*.json", "*.safetensors", "*.jinja"]
_UNWANTED = ["*/*", "consolidated*"]  # Further copies of the weights.
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


def locate(model: str | os.PathLike[str]) -> Path:
    """A path that exists. A complete download is used as it is, without the network."""
    name = os.fspath(model)
    if name and (path := Path(name).expanduser()).exists():
        return path
    if not isinstance(model, str) or not _HUB_NAME.fullmatch(name):
        raise FileNotFoundError(
            f"There is no file or folder {name!r}, and it is not a Hugging Face name like owner/model."
        )

    from huggingface_hub import errors, snapshot_download  # Slow to import.

    def snapshot(offline: bool) -> Path:
        return Path(
            snapshot_download(name, allow_patterns=_WANTED, ignore_patterns=_UNWANTED, local_files_only=offline)
        )

    with contextlib.suppress(OSError, FormatError):
        if shards(cached := snapshot(offline=True)) and (cached / "config.json").exists():
            return cached
    try:
        return snapshot(offline=False)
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
