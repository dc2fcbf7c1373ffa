"""A model as its files describe it, whatever their format.

Tensors go by bitmill's own names: `embedding`, `norm`, `before_head`, `head`, and for layer 0, `0.` followed by

    attention_norm  q  k  v  q_norm  k_norm  sinks  attention_sub_norm  o
    mlp_norm  gate  up  mlp_sub_norm  down       or       router  experts.gate  experts.up  experts.down

A projection's bias adds `_bias` to its name.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bitmill.formats.errors import FormatError
from bitmill.formats.lazy import LazyWeights, Tensor
from bitmill.llm.settings import Settings
from bitmill.quant.quantized import Quantized

Progress = Callable[[str, int, int], None]  # What is being done, and how many parts of how many are finished.
LazyTensors = dict[str, Callable[[], Tensor | list[Tensor]]]  # Experts may come as a list.


@dataclass(frozen=True)
class TextFiles:
    """The contents of tokenizer.json, tokenizer_config.json and generation_config.json."""

    tokenizer: str
    tokenizer_config: Settings
    generation_config: Settings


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


def layer_of(name: str) -> str:
    """The number of a tensor's layer, or the name of a tensor outside the layers."""
    return name.partition(".")[0]


def rows_of(tensor: Tensor, index: Any) -> Tensor:
    return tensor.take(index) if isinstance(tensor, Quantized) else tensor[index]


def split_gate_up(source: Path, name: str, read: Callable[[], Tensor], *, interleaved: bool = False) -> LazyTensors:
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
