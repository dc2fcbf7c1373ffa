"""A vision tower as its files describe it. Its tensors go by bitmill's own names."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from bitmill.base.config import Config
from bitmill.checkpoints import recipe
from bitmill.checkpoints.checkpoint import own_name, renamed
from bitmill.checkpoints.tensor_file import TensorFile
from bitmill.graph.recording import Graph
from bitmill.graph.tensors import LazyTensors, Loaded
from bitmill.models.edits import Edits
from bitmill.models.towers import names
from bitmill.models.towers.tower import Tower


@dataclass(frozen=True)
class TowerCheckpoint:
    settings: Config  # In the form that `read_tower` takes.
    tower: Tower
    tensors: LazyTensors
    stored: TensorFile
    nbytes: int  # In its files.
    is_final: bool = False  # Whether it runs as it is stored, floats included.

    def graph(self) -> Graph:
        return self.tower.graph(self.tensors)

    def at_width(self, bits: int | str | None) -> "TowerCheckpoint":
        """`bits` is the language model's. A tower is small and bears little rounding, so it has 8 bits, or floats."""
        if self.is_final or bits == recipe.UNQUANTIZED:
            return self

        def read(name: str) -> Loaded:
            tensor = self.tensors[name]()
            return recipe.wide(self.settings.source, name, tensor) if isinstance(tensor, np.ndarray) else tensor

        matrices = self.graph().roles.keys() - set(self.tower.float_matrices)
        return replace(self, tensors=self.tensors | {name: partial(read, name) for name in matrices})


def with_own_names(
    settings: Config, tower: Tower, file: TensorFile, tensors: Iterable[str], file_format: str
) -> TowerCheckpoint:
    own_names = {name: _own_name_of(name) for name in tensors if not names.UNUSED.fullmatch(name)}
    shapes = {own: file.entries[name].shape or () for name, own in own_names.items()}
    if shapes.get("0.up", ())[-1:] not in ((), (tower.hidden_size,)):  # llama.cpp's converter once swapped the two.
        own_names = {name: _with_up_and_down_swapped(own) for name, own in own_names.items()}
    edits = Edits(settings.source, renamed(file, own_names, file.__getitem__), is_gguf=file_format != "safetensors")
    tower.edit(edits, file_format)
    return TowerCheckpoint(settings, tower, edits.tensors, file, sum(file.entries[name].nbytes for name in own_names))


def _own_name_of(name: str) -> str:
    """A name that is unknown stays as it is."""
    match = names.NAME.fullmatch(name)
    assert match
    table = names.IN_LAYER if match["layer"] else names.OUTSIDE
    own = own_name(table, match["layer"], match["module"], is_bias=bool(match["bias"]))
    return own + (match["bound"] or "") if own else name


def _with_up_and_down_swapped(name: str) -> str:
    layer, _, rest = name.partition(".")
    swapped = {"up": "down", "down": "up", "up_bias": "down_bias", "down_bias": "up_bias"}
    return f"{layer}.{swapped[rest]}" if layer.isdecimal() and rest in swapped else name
