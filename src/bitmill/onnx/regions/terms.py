"""Nodes that bitmill cannot run by themselves, but can as parts of a pattern, such as a norm that is written out.

Such a node joins its region as a `Term`. If no pattern takes it up, something outside reads it, and it leaves again.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from bitmill.graph.operations import Rows
from bitmill.onnx.graph_view import FLOAT32, INT32, INT64, Node, View

_MAX_LISTED = 8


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


def constant_operand(view: View, name: str) -> Any:
    if view.types.get(name) in (FLOAT32, INT32, INT64):
        array = view.constants[name]()
        if array.dtype.kind == "i" and array.ndim <= 1 and array.size <= _MAX_LISTED:
            return array.tolist()
        if array.shape in ((), (1,)):
            return array.item()
    return Constant(name)
