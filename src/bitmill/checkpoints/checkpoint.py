"""A model as its files describe it, whatever their format. Its tensors go by bitmill's own names."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bitmill.base.config import Config
from bitmill.base.errors import FormatError
from bitmill.base.model_files import present_in
from bitmill.checkpoints.gguf.file import Gguf
from bitmill.checkpoints.stored.tensors import StoredTensors
from bitmill.checkpoints.tensor_file import TensorEntry, TensorFile
from bitmill.graph.recording import Graph
from bitmill.graph.tables import Table
from bitmill.graph.tensors import LazyTensors, Tensor
from bitmill.models import read_config
from bitmill.models.edits import rows_of
from bitmill.quant.quantized import Quantized, gate_and_up_rows
from bitmill.text.files import TextFiles
from bitmill.text.sentences import SentenceSettings


@dataclass(frozen=True)
class Checkpoint:
    source: str
    config: Config
    text: TextFiles
    tensors: LazyTensors
    stored: TensorFile  # The files' own tensors,
    loaded: dict[str, TensorEntry]  # and those among them that running it brings into memory, by our names.
    is_quantized: bool
    predicts: bool = True  # Or else it is wanted for its embeddings.
    adapter_files: list[Path] = field(default_factory=list)
    projector: Path | None = None  # A vision tower that Ollama keeps as a file of its own.

    @property
    def float_weights(self) -> int:
        return sum(math.prod(entry.shape or ()) for entry in self.loaded.values())

    @property
    def expert_share(self) -> float:
        """The share of its bytes that routed experts take."""
        experts = sum(entry.nbytes for name, entry in self.loaded.items() if ".experts." in name)
        return experts / max(sum(entry.nbytes for entry in self.loaded.values()), 1)

    @property
    def files(self) -> list[Path]:
        """Lists the files that the checkpoint was read from, the weights first."""
        weights = self.stored
        beside = (
            []
            if isinstance(weights, Gguf)
            else present_in(weights.path if weights.path.is_dir() else weights.path.parent)
        )
        return weights.files + beside + self.adapter_files

    @property
    def is_causal(self) -> bool:
        return read_config(self.config).is_causal

    @property
    def is_meant_to_write(self) -> bool:
        """A decoder whose files say how to pool is meant for embedding, and one with a classifier for ranking."""
        return self.is_causal and "classifier" not in self.tensors and not SentenceSettings.read(self.config).modes

    def graph(self) -> Graph:
        """Refuses a setting or a tensor that the family has no place for."""
        return read_config(self.config).graph(self.tensors, predicts=self.predicts)

    def for_embedding(self) -> "Checkpoint":
        if isinstance(self.stored, StoredTensors) and "norm" in self.tensors and np.all(self.tensors["norm"]() == 1):
            raise ValueError(
                f"{self.source} was calibrated to write text, which rotated its hidden states. Use its float model."
            )
        tensors = {name: read for name, read in self.tensors.items() if name not in ("head", "head_bias")}
        return replace(self, tensors=tensors, predicts=False)

    def without_copied_head(self) -> "Checkpoint":
        """A tied model may store its head again. One that differs from the embedding is used, as in transformers."""
        tensors = self.tensors
        has_both = self.config.get("tie_word_embeddings", bool) and tensors.keys() >= {"embedding", "head"}
        if has_both and are_equal(tensors["embedding"](), tensors["head"]()):
            return replace(self, tensors={name: read for name, read in tensors.items() if name != "head"})
        return self


def are_equal(first: Any, second: Any) -> bool:
    def arrays(tensor: Any) -> list[Any]:
        return (
            [tensor.stream, *(parameter.values for parameter in tensor.block_parameters)]
            if isinstance(tensor, Quantized)
            else [tensor]
        )

    return type(first) is type(second) and all(map(np.array_equal, arrays(first), arrays(second)))


def layer_of(name: str) -> str:
    """The number of a tensor's layer, or the name of a tensor outside the layers."""
    return name.partition(".")[0]


def is_table(name: str) -> bool:
    """Whether a tensor stays in its file."""
    return name.partition("#")[0].endswith(".table")


def own_name(names: Mapping[str, str], layer: str | None, module: str, *, is_bias: bool) -> str | None:
    """Returns bitmill's name for a tensor, by a family's patterns.

    One expert's tensor, or one shard, ends in `#` and its number.
    """
    for pattern, own in names.items():
        if found := re.fullmatch(pattern, module):
            stem, mark, number = found.expand(own).partition("#")
            return f"{'' if layer is None else f'{layer}.'}{stem}{'_bias' if is_bias else ''}{mark}{number}"
    return None


def loaded_entries(weights: TensorFile, own_names: Mapping[str, str]) -> dict[str, TensorEntry]:
    return {own: weights.entries[name] for name, own in own_names.items() if not is_table(own)}


def renamed(
    weights: TensorFile, own_names: Mapping[str, str], read: Callable[[str], Tensor], *, interleaved: bool = False
) -> LazyTensors:
    """Returns the tensors by bitmill's names, with experts and shards gathered. No two may come to one name."""
    source = weights.path

    def table(names: dict[int, str]) -> Table:
        if sorted(names) != list(range(len(names))):
            raise FormatError(f"{source}: the shards beside {min(names.values())} have gaps.")
        return weights.table([names[index] for index in range(len(names))])

    def stacked(names: dict[int, str]) -> Tensor | list[Tensor]:
        experts: list[Any] = [read(names[index]) for index in range(len(names)) if index in names]
        if len(experts) < len(names) or len({expert.shape for expert in experts}) > 1:
            raise FormatError(f"{source}: the experts beside {min(names.values())} have gaps or differ in shape.")
        return experts if any(isinstance(expert, Quantized) for expert in experts) else np.stack(experts)

    tensors: LazyTensors = {}
    origins: dict[str, str] = {}
    separate: dict[str, dict[int, str]] = defaultdict(dict)

    def claim(own: str, name: str) -> str:
        if origins.setdefault(own, name) != name:
            raise FormatError(f"{source}: the tensors {origins[own]} and {name} both stand for {own}.")
        return own

    for name, own in own_names.items():
        stem, _, expert = claim(own, name).partition("#")
        if expert.isdecimal():
            separate[stem][int(expert)] = name
        elif is_table(own):
            tensors[own] = partial(table, {0: name})
        elif "experts.gate_up" in own:
            halves = _split_gate_up(source, own, partial(read, name), interleaved)
            tensors |= {claim(part, name): half for part, half in halves.items()}
        else:
            tensors[own] = partial(read, name)
    for own, names in separate.items():
        tensors[claim(own, min(names.values()))] = partial(table if is_table(own) else stacked, names)
    return tensors


def _split_gate_up(source: Path, name: str, read: Callable[[], Tensor], interleaved: bool) -> LazyTensors:
    """Splits a tensor that holds each expert's gate and up rows, one after the other or interleaved."""

    def half(which: int) -> Tensor:
        both = read()
        if len(both.shape) < 2 or both.shape[1] % 2:
            raise FormatError(
                f"{source}: the tensor for {name} cannot hold gate and up rows in shape {list(both.shape)}."
            )
        return rows_of(both, gate_and_up_rows(both.shape[1], interleaved=interleaved)[which])

    return {name.replace("gate_up", part): partial(half, which) for which, part in enumerate(("gate", "up"))}
