"""Nodes that bitmill cannot run by themselves, but can as parts of a pattern, such as a norm that is written out.

Such a node joins its region as a `Term`. If no pattern takes it up, something outside reads it, and it leaves again.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from bitmill.graph.operations import Rows
from bitmill.onnx.graph_view import Node

BATCH, TOKENS = "batch", "tokens"  # Sizes that are known only at run time.


class Constant(NamedTuple):
    """One that is more than a float or a few integers, which stand for themselves."""

    name: str


class Outside(NamedTuple):
    name: str


class Heads(NamedTuple):
    """Rows as [batch][token][head][dimension]."""

    rows: Rows
    size: int


class Flat(NamedTuple):
    """Rows as [token of any sequence][column]."""

    rows: Rows


@dataclass(frozen=True, eq=False)
class Term:
    operator: str
    inputs: tuple[Any, ...]  # Terms, rows, numbers and the classes above. A sum or a product has its constant last.
    node: Node
    output: int = 0

    def axes(self) -> Any:
        """Later opsets moved them from an attribute to an input."""
        return self.node.attributes.get("axes", self.inputs[1] if len(self.inputs) > 1 else None)

    def has(self, **wanted: Any) -> bool:
        """Each is a pair of the attribute's default and its allowed values."""
        return all(self.node.attributes.get(name, default) in allowed for name, (default, allowed) in wanted.items())


def sizes(operand: Any) -> Any:
    """Works out a number or a list from the shapes of a region's values. Returns None if it is no such thing."""
    try:
        return _computed(operand).tolist()
    except (TypeError, ValueError, IndexError, ZeroDivisionError):  # As for arithmetic on `BATCH`.
        return None


def _computed(operand: Any) -> Any:
    match operand:
        case int() | float() | list():
            return np.array(operand, object)
        case Term("Shape", [x], node):
            return np.array(_shape_of(x)[node.attributes.get("start") : node.attributes.get("end")], object)
        case Term("Gather", [x, int() | list() as index]) if operand.has(axis=(0, [0])):
            return np.array(_computed(x)[index], object)
        case Term("Slice", [x, first, stop, *rest]) if rest in ([], [[0]], [[0], [1]]):
            return _computed(x)[_computed(first).item() : _computed(stop).item()]
        case Term("Unsqueeze", [x, *_]) if operand.axes() == [0] and not _computed(x).ndim:
            return _computed(x)[None]
        case Term("Reshape", [x, [-1]]):
            return _computed(x).reshape(-1)
        case Term("Concat", parts):
            return np.concatenate(list(map(_computed, parts)))
        case Term("Cast", [x]) if operand.has(to=(None, [1])):
            return _computed(x).astype(np.float32)
        case Term("Sqrt", [x]):
            return np.sqrt(_computed(x).astype(np.float32))
        case Term("Div", [float(dividend), x]):
            return np.float32(dividend) / _computed(x).astype(np.float32)
    raise TypeError


def _shape_of(operand: Any) -> list[int | str]:
    """Whoever uses the result requires rows to be by sequence and position."""
    match operand:
        case Rows():
            return [BATCH, TOKENS, operand.columns]
        case Heads(rows, size):
            return [BATCH, TOKENS, rows.columns // size, size]
        case Term("Transpose", [x], node):
            return [_shape_of(x)[axis] for axis in node.attributes.get("perm")]  # type: ignore[union-attr]
    raise TypeError
