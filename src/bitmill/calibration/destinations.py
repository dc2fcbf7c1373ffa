"""Where a quantized model goes: a folder of bitmill's own, or a file for llama.cpp or ONNX Runtime."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from bitmill.base import atomic
from bitmill.base.errors import FormatError
from bitmill.base.memory import require_memory
from bitmill.base.progress import Progress
from bitmill.calibration.grids import candidates
from bitmill.calibration.passes import nearest
from bitmill.calibration.passes.budget import Inventory
from bitmill.checkpoints import exporter, recipe
from bitmill.checkpoints.checkpoint import Checkpoint, is_table
from bitmill.checkpoints.exporter import Exporter
from bitmill.checkpoints.genai.writer import OnnxExporter
from bitmill.checkpoints.gguf.writer import GgufExporter
from bitmill.checkpoints.opening import open_checkpoint
from bitmill.checkpoints.stored import folder
from bitmill.checkpoints.stored.folder import Shard
from bitmill.checkpoints.stored.tensors import TOWER_PREFIX, StoredTensors
from bitmill.checkpoints.towers.checkpoint import TowerCheckpoint
from bitmill.checkpoints.towers.source import CannotSee, TowerSource
from bitmill.engine.rounding import default


@dataclass(frozen=True)
class Saved:
    reopen: Callable[[], Checkpoint]
    nbytes: int  # Of all its files.
    tensor_bytes: int  # Without tables and a vision tower.


def destination(path: Path, table_bits: int, *, overwrite: bool) -> "Folder | Export":
    """Refuses one that would lose something."""
    if kind := _EXPORTS.get(path.suffix.lower()):
        return Export(path, *kind, overwrite=overwrite)
    return Folder(path, table_bits, overwrite=overwrite)


class Folder:
    candidates = candidates.OWN

    def __init__(self, path: Path, table_bits: int, *, overwrite: bool) -> None:
        folder.check_destination(path, overwrite=overwrite)
        self._path = path
        self._table_bits = table_bits
        self._overwrite = overwrite

    def accept(self, source: Checkpoint, bits: int | str | None) -> Checkpoint:
        """A stored folder takes any model."""
        return source

    def tower_of(self, source: Checkpoint) -> TowerCheckpoint | None:
        """A tower that bitmill cannot run is left out, with a warning before any long work."""
        found = TowerSource.of(source)
        if not source.predicts or not (found.is_at_hand or found.is_inside):
            return None
        try:
            (tower := found.open(may_download=True)).graph()
        except (CannotSee, FormatError) as reason:
            warnings.warn(f"The saved model will not see images: {reason}", stacklevel=3)
            return None
        return tower

    def rounded(self, source: Checkpoint, bits: int | str | None, progress: Progress) -> Checkpoint:
        bits = bits or (None if source.predicts else recipe.ENCODER_BITS)
        recipe.check_width(source, bits)
        return default.at_width(source, bits, progress)

    def save(self, source: Checkpoint, shards: Iterable[Shard], tower: TowerCheckpoint | None) -> Saved:
        path = self._path
        folder.save_shards(source, shards, path, self._table_bits, tower, overwrite=self._overwrite)
        entries = StoredTensors(path).entries
        loaded = sum(
            entries[name].nbytes for name in entries if not is_table(name) and not name.startswith(TOWER_PREFIX)
        )
        return Saved(
            partial(open_checkpoint, path),
            sum(file.stat().st_size for file in path.iterdir() if file.is_file()),
            loaded,
        )


class Export:
    _exporter: Exporter

    def __init__(
        self, path: Path, kind: type[Exporter], candidates: candidates.CandidateTypes, *, overwrite: bool
    ) -> None:
        exporter.check_free(kind.paths(path), overwrite=overwrite)
        self.candidates = candidates
        self._path = (
            path.resolve() if kind.paths(path) == [path] else path
        )  # Only a lone file is written through a link.
        self._kind = kind
        self._overwrite = overwrite

    def accept(self, source: Checkpoint, bits: int | str | None) -> Checkpoint:
        """Returns the model to round. Refuses one that the format cannot express, before any long work."""
        widths = sorted({grid.bits for grid in self.candidates.grids})
        if bits not in (None, *widths):
            raise ValueError(f"A {self._path.suffix} file takes bits of {', '.join(map(str, widths))}, not {bits!r}.")
        if not source.predicts:
            raise ValueError(f"{source.source} embeds texts, and such a model can be saved only as a folder.")
        self._exporter = self._kind(source)
        require_memory(f"Exporting {source.source}", recipe.estimated_bytes(source, bits), "Save it as a folder")
        group_of = self.candidates.group_of
        stored_with = self._exporter.stored_with
        self.candidates = replace(
            self.candidates, group_of=lambda key: group_of(key._replace(name=stored_with(key.name)))
        )
        return self._exporter.source

    def tower_of(self, source: Checkpoint) -> TowerCheckpoint | None:
        if TowerSource.of(source).is_at_hand:
            warnings.warn(f"A {self._path.suffix} file leaves out the vision tower. A folder keeps it.", stacklevel=3)
        return None

    def rounded(self, source: Checkpoint, bits: int | str | None, progress: Progress) -> Checkpoint:
        width = int(bits or recipe.DEFAULT_BITS)
        recipe.warn_if_ruinous(width)
        grids = Inventory.of(source, source.graph(), self.candidates).at_width(width)
        return nearest.on_grids(default.rescaled(source, width, progress), grids)

    def save(self, source: Checkpoint, shards: Iterable[Shard], tower: TowerCheckpoint | None) -> Saved:
        tensors: dict[str, Any] = {name: tensor for shard in shards for name, tensor in shard.items()}
        model = replace(source, tensors={name: partial(tensors.__getitem__, name) for name in tensors})
        paths = self._kind.paths(self._path)
        with atomic.staging(self._path.parent, self._path.name) as folder:
            tensor_bytes = self._exporter.write(model, folder / self._path.name)
            exporter.check_free(paths, overwrite=self._overwrite)
            self._exporter.install(folder / self._path.name, self._path)
        return Saved(lambda: model, sum(path.stat().st_size for path in paths), tensor_bytes)


_EXPORTS: dict[str, tuple[type[Exporter], candidates.CandidateTypes]] = {
    ".gguf": (GgufExporter, candidates.GGUF),
    ".onnx": (OnnxExporter, candidates.ONNX),
}
