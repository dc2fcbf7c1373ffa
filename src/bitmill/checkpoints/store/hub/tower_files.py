"""What only images need of a model on the hub: a GGUF file's `mmproj`, or its processor's settings."""

import warnings
from pathlib import Path

from bitmill.base.config import Config
from bitmill.base.model_files import IMAGE_PROCESSOR_FILES, ModelFile
from bitmill.checkpoints.gguf.file import Gguf, projector_beside
from bitmill.checkpoints.gguf.header import is_gguf
from bitmill.checkpoints.store.hub import snapshots
from bitmill.checkpoints.store.hub.download import Announce, Unreachable, download_for_tower
from bitmill.checkpoints.store.hub.names import HubName
from bitmill.checkpoints.towers.gguf import may_have_tower
from bitmill.models import TOWERS


def fetch_beside(model: Path, announce: Announce = lambda planned: None) -> None:
    """Fetches them from the commit that `model` came from. It does nothing for a model from elsewhere."""
    if name := _name_of(model):
        try:
            download_for_tower(name, announce)
        except Unreachable as error:
            raise FileNotFoundError(
                f"Hugging Face did not provide what {name.repository} needs for images ({error}). {error.advice}"
            ) from None


def complete(model: Path, announce: Announce = lambda planned: None) -> None:
    """For `pull`. It asks the hub only about a model that may have a tower, and may lack something for it."""
    if model.suffix.lower() == ".gguf":
        lacks = is_gguf(model) and may_have_tower(Gguf(model)) and not projector_beside(model)
    else:
        config = Config.read(model / ModelFile.CONFIG, optional=True)
        lacks = config.entries.get("model_type") in TOWERS and may_lack_settings(model)
    try:
        if lacks:
            fetch_beside(model, announce)
    except FileNotFoundError as error:  # The language model is whole, and most have no tower.
        warnings.warn(str(error), stacklevel=2)


def may_lack_settings(folder: Path) -> bool:
    name = _name_of(folder)
    return bool(name and not all(snapshots.is_settled(name, file) for file in IMAGE_PROCESSOR_FILES))


def advice(model: Path) -> str:
    name = _name_of(model)
    return f"Run `bitmill pull {name.repository}{f'/{name.path}' if name.path else ''}`." if name else ""


def _name_of(path: Path) -> HubName | None:
    snapshot = next((each for each in (path, *path.parents) if each.parent.name == "snapshots"), None)
    if not snapshot or snapshot.parents[2:3] != (snapshots.cache().absolute(),):
        return None
    inside = "" if path == snapshot else path.relative_to(snapshot).as_posix()
    return HubName(snapshots.repository_id(snapshot.parents[1]), snapshot.name, inside)
