"""A model as its files describe it, whatever their format. Its tensors go by bitmill's own names."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bitmill.formats.errors import FormatError
from bitmill.formats.lazy import LazyTensors, LazyWeights, Tensor
from bitmill.formats.settings import Settings
from bitmill.graph.recording import Graph
from bitmill.models import read_config
from bitmill.quant.quantized import Quantized
from bitmill.text.files import TextFiles


@dataclass(frozen=True)
class Checkpoint:
    source: str
    config: Settings
    text: TextFiles
    tensors: LazyTensors
    stored: LazyWeights  # The same tensors, as their files have them.
    is_quantized: bool

    @property
    def float_weights(self) -> int:
        return sum(math.prod(entry.shape or ()) for entry in self.stored.entries.values())

    def graph(self) -> Graph:
        """Refuses a setting or a tensor that the family has no place for."""
        return read_config(self.config).graph(self.tensors)

    def without_copied_head(self) -> "Checkpoint":
        """A tied model may store its head again. One that differs from the embedding is used, as in transformers."""
        tensors = self.tensors
        has_both = self.config.get("tie_word_embeddings", bool) and tensors.keys() >= {"embedding", "head"}
        if has_both and _are_equal(tensors["embedding"](), tensors["head"]()):
            return replace(self, tensors={name: read for name, read in tensors.items() if name != "head"})
        return self


def _are_equal(first: Any, second: Any) -> bool:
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


def name_in_layer(names: Mapping[str, str], layer: str, module: str, *, is_bias: bool) -> str | None:
    """By a family's patterns. One expert's tensor ends in `#` and its number."""
    for pattern, own in names.items():
        if found := re.fullmatch(pattern, module):
            stem, mark, expert = found.expand(own).partition("#")
            return f"{layer}.{stem}{'_bias' if is_bias else ''}{mark}{expert}"
    return None


def rows_of(tensor: Tensor, index: Any) -> Tensor:
    return tensor.take(index) if isinstance(tensor, Quantized) else tensor[index]


def renamed(
    source: Path, own_names: Mapping[str, str], read: Callable[[str], Tensor], *, interleaved: bool = False
) -> LazyTensors:
    """By bitmill's names, in which one expert's tensor ends in `#` and its number. No two may come to one name."""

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
        elif "experts.gate_up" in own:
            halves = _split_gate_up(source, own, partial(read, name), interleaved)
            tensors |= {claim(part, name): half for part, half in halves.items()}
        else:
            tensors[own] = partial(read, name)
    return tensors | {claim(own, min(names.values())): partial(stacked, names) for own, names in separate.items()}


def _split_gate_up(source: Path, name: str, read: Callable[[], Tensor], interleaved: bool) -> LazyTensors:
    """For a tensor that holds each expert's gate and up rows, one after the other or in turns."""

    def half(which: int) -> Tensor:
        both = read()
        if len(both.shape) < 2 or both.shape[1] % 2:
            raise FormatError(
                f"{source}: the tensor for {name} cannot hold gate and up rows in shape {list(both.shape)}."
            )
        count = both.shape[1] // 2
        return rows_of(both, np.s_[:, which::2] if interleaved else np.s_[:, which * count : (which + 1) * count])

    return {name.replace("gate_up", part): partial(half, which) for which, part in enumerate(("gate", "up"))}
