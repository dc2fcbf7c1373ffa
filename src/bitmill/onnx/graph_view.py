"""An ONNX graph as plain data, whether it comes from a file or from a session."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

FLOAT32, UINT8, INT8, INT32, INT64, FLOAT16, UINT4, INT4 = 1, 2, 3, 6, 7, 10, 21, 22  # ONNX's element types.


@dataclass(frozen=True, eq=False)
class Node:
    name: str
    operator: str
    domain: str
    inputs: tuple[str, ...]  # Those that are left out are "".
    outputs: tuple[str, ...]
    attributes: dict[str, Any]
    captured: tuple[str, ...] = ()  # What its subgraphs read.

    def input(self, index: int) -> str:
        return self.inputs[index] if index < len(self.inputs) else ""

    def output(self, index: int) -> str:
        return self.outputs[index] if index < len(self.outputs) else ""


@dataclass
class View:
    nodes: list[Node]  # Each comes after those that it reads.
    constants: dict[str, Callable[[], NDArray[Any]]]  # Those of 4 bits come as bytes: see `packed_shape`.
    types: dict[str, int]  # Of the values whose element type is known.
    outputs: set[str]
    widths: dict[str, int] = field(default_factory=dict)  # The last sizes that are known.


def packed_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """Returns the shape of the bytes of a 4-bit tensor. It is flat if a byte may hold parts of two rows."""
    return (*shape[:-1], shape[-1] // 2) if shape and shape[-1] % 2 == 0 else (-(-math.prod(shape) // 2),)
