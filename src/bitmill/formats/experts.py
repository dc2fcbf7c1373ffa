"""The ways in which checkpoints name and stack their experts."""

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitmill.formats.files import read_json
from bitmill.formats.safetensors import Safetensors

PROJECTIONS = ("gate", "up", "down")
# All experts in one tensor: gate rows then up rows, and down.
_STACKED = [("input_linear.weight", "output_linear.weight"), ("experts.gate_up_proj", "experts.down_proj")]
# A tensor for each projection of each expert.
_SEPARATE = [("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")]


def expert_blocks(tensors: Mapping[str, Any]) -> Iterator[str]:
    """The name, up to its last dot, of each block that holds experts."""
    endings = [stacked for stacked, _ in _STACKED] + [f"experts.0.{names[0]}.weight" for names in _SEPARATE]
    for name in tensors:
        yield from (name.removesuffix(ending) for ending in endings if name.endswith(f".{ending}"))


def read_block(tensors: Mapping[str, Any], block: str) -> dict[str, NDArray[Any]]:
    """Gate, up and down, each [E, N, K]."""
    for first, second in _STACKED:
        if block + first in tensors:
            gate, up = np.split(tensors[block + first], 2, axis=1)
            return {"gate": gate, "up": up, "down": tensors[block + second]}
    names = next(names for names in _SEPARATE if f"{block}experts.0.{names[0]}.weight" in tensors)
    count = next(e for e in itertools.count() if f"{block}experts.{e}.{names[0]}.weight" not in tensors)
    return {
        projection: np.stack([tensors[f"{block}experts.{e}.{name}.weight"] for e in range(count)])
        for projection, name in zip(PROJECTIONS, names, strict=True)
    }


def first_experts(tensors: Safetensors) -> tuple[dict[str, NDArray[np.float32]], int] | None:
    """The first layer of experts, if there is one, and how many of them a token takes."""
    blocks = sorted(expert_blocks(tensors), key=lambda name: list(map(int, re.findall(r"\d+", name))))
    if not blocks:
        return None
    config = read_json(tensors.files[0].parent / "config.json")
    projections = {name: stack.astype(np.float32) for name, stack in read_block(tensors, blocks[0]).items()}
    return projections, config.get("num_experts_per_tok", 2)
