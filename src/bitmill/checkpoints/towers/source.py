"""Where a model's vision tower is. Finding that out costs nothing, and the tower is opened with the first image."""

import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from bitmill.base import caches
from bitmill.base.config import Config
from bitmill.base.errors import FormatError
from bitmill.base.model_files import IMAGE_PROCESSOR_CONFIG, PROCESSOR_CONFIG, ModelFile
from bitmill.checkpoints.checkpoint import Checkpoint
from bitmill.checkpoints.gguf.file import Gguf, projector_beside
from bitmill.checkpoints.safetensors.packed_checkpoint import PackedCheckpoint
from bitmill.checkpoints.store.hub import tower_files
from bitmill.checkpoints.stored.tensors import TOWER_PREFIX, StoredTensors
from bitmill.checkpoints.towers.checkpoint import TowerCheckpoint, with_own_names
from bitmill.checkpoints.towers.gguf import from_gguf, has_own_tower
from bitmill.checkpoints.weights import open_weights
from bitmill.models import TOWERS
from bitmill.models.towers import names, read_tower


class CannotSee(ValueError):
    """Its text says why a model takes no images."""


@dataclass(frozen=True)
class TowerSource:
    path: Path  # Of the language model.
    text: Config
    projector: Path | None  # A GGUF file of the tower alone, if one was named.
    is_inside: bool  # Whether the language model's own files hold a tower.
    is_gguf: bool
    stamps: dict[Path, tuple[int, int, int]]

    @staticmethod
    def of(model: Checkpoint, mmproj: str | os.PathLike[str] | None = None) -> "TowerSource":
        file = model.stored
        projector = Path(mmproj).expanduser().absolute() if mmproj else model.projector
        if mmproj and not (projector and projector.is_file()):
            raise FileNotFoundError(f"There is no mmproj file {os.fspath(mmproj)!r}.")
        match file:
            case Gguf():
                is_inside = has_own_tower(file)
            case StoredTensors():
                is_inside = file.tower_settings is not None
            case _:
                is_inside = isinstance(file, PackedCheckpoint) and any(map(names.IN_SAFETENSORS.fullmatch, file))
        files = [each.absolute() for each in file.files if is_inside]
        stamps = dict(zip(files, caches.stamps(files), strict=True))
        return TowerSource(file.path.absolute(), model.config, projector, is_inside, isinstance(file, Gguf), stamps)

    @property
    def is_at_hand(self) -> bool:
        """Whether a tower of a family that bitmill runs is on this machine."""
        if self.is_inside and (self._folder / ModelFile.MANIFEST).exists():
            return True
        if self.is_inside and not self.is_gguf:
            return Config.read(self._folder / ModelFile.CONFIG).entries.get("model_type") in TOWERS
        return bool(self.projector or self.is_inside or (self.is_gguf and projector_beside(self.path)))

    def open(self, max_tokens: int | None = None, *, may_download: bool = False) -> TowerCheckpoint:
        if self.projector:
            return from_gguf(Gguf(self.projector), self.text, max_tokens)
        if self.is_gguf and not self.is_inside:
            if not projector_beside(self.path) and may_download:
                tower_files.fetch_beside(self.path)
            if not (projector := projector_beside(self.path)):
                how = tower_files.advice(self.path) or "Put it there, or give it as mmproj= or --mmproj."
                raise CannotSee(f"no mmproj file lies beside it. If it was published with one: {how}")
            return from_gguf(Gguf(projector), self.text, max_tokens)
        if not self.is_inside:
            raise CannotSee("it has no vision tower. Choose a model that has one.")
        if list(self.stamps.values()) != caches.stamps(self.stamps):
            raise FormatError(f"{self.path} has changed since bitmill loaded it. Load it again.")
        match open_weights(self.path):
            case Gguf() as file:
                return from_gguf(file, self.text, max_tokens)
            case StoredTensors() as stored:
                return self._from_stored(stored, max_tokens)
            case weights:
                settings = self._settings(may_download)
                tower = read_tower(settings, self.text, max_tokens)
                tensors = filter(names.IN_SAFETENSORS.fullmatch, weights)
                return with_own_names(settings, tower, weights, tensors, "safetensors")

    @property
    def _folder(self) -> Path:
        return self.path if self.path.is_dir() else self.path.parent

    def _settings(self, may_download: bool) -> Config:
        config = Config.read(self._folder / ModelFile.CONFIG)
        if (model_type := config.get("model_type", str)) not in TOWERS:
            raise CannotSee(
                f"bitmill does not run the vision tower of {model_type}. docs/images.md lists those it does."
            )
        if tower_files.may_lack_settings(self._folder):
            if not may_download:
                raise CannotSee(
                    f"its processor's settings have not been downloaded. {tower_files.advice(self._folder)}"
                )
            tower_files.fetch_beside(self._folder)
        processor = Config.read(self._folder / PROCESSOR_CONFIG, optional=True).get("image_processor", dict)
        processor = processor or Config.read(self._folder / IMAGE_PROCESSOR_CONFIG, optional=True).entries
        own = {key: value for key, value in config.entries.items() if key not in ("text_config", "audio_config")}
        return Config(config.source, own | {"image_processor": processor})

    def _from_stored(self, stored: StoredTensors, max_tokens: int | None) -> TowerCheckpoint:
        stored.verify_tower()
        settings = Config(str(stored.path / ModelFile.MANIFEST), stored.tower_settings or {})
        own = [name for name in stored if name.startswith(TOWER_PREFIX)]
        tensors = {name.removeprefix(TOWER_PREFIX): partial(stored.__getitem__, name) for name in own}
        nbytes = sum(stored.entries[name].nbytes for name in own)
        tower = read_tower(settings, self.text, max_tokens)
        return TowerCheckpoint(settings, tower, {**tensors}, stored, nbytes, is_final=True)
