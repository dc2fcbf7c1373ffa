"""A model as its files describe it, whatever their format.

Tensors go by bitmill's own names: `embedding`, `norm`, `before_head`, `head`, and for layer 0, `0.` followed by

    attention_norm  q  k  v  q_norm  k_norm  sinks  attention_sub_norm  o
    mlp_norm  gate  up  mlp_sub_norm  down       or       router  experts.gate  experts.up  experts.down

A projection's bias adds `_bias` to its name.
"""

from collections.abc import Callable
from dataclasses import dataclass

from bitmill.formats.lazy import LazyWeights, Tensor
from bitmill.llm.settings import Settings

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


def layer_of(name: str) -> str:
    """The number of a tensor's layer, or the name of a tensor outside the layers."""
    return name.partition(".")[0]
