"""Shapes that a graph works out at run time, from those of a region's values."""

from typing import Any

import numpy as np

from bitmill.graph.operations import Rows
from bitmill.onnx.graph_view import INT64, View
from bitmill.onnx.regions.terms import Heads, Outside, Term, constant_operand

BATCH, TOKENS = "batch", "tokens"  # Sizes that are known only at run time.
_OPERATORS = ("Shape", "Gather", "Slice", "Unsqueeze", "Reshape", "Concat")
_DEEPEST = 6  # Nodes between a Shape and its use.


class OutsideSizes:
    """Those that ONNX Runtime's nodes find from a region's origin. They are kept for when only the region is seen."""

    def __init__(self, view: View) -> None:
        # They are read now, since a session's graph does not last.
        read = {name for node in view.nodes if node.operator in _OPERATORS for name in node.inputs}
        integers = (name for name in read & view.constants.keys() if view.types.get(name) == INT64)
        self._constants = {name: constant_operand(view, name) for name in integers}
        self._makers = {name: node for node in view.nodes if node.operator in _OPERATORS for name in node.outputs}
        self._known: dict[tuple[str, str], Any] = {}

    def of(self, name: str, origin: str, rows: Rows) -> Any:
        def operand(name: str, depth: int) -> Any:
            if name in self._constants:
                return self._constants[name]
            if name == origin:
                return rows
            if not depth or (node := self._makers.get(name)) is None:
                return Outside(name)
            return Term(node.operator, tuple(operand(each, depth - 1) for each in node.inputs), node)

        if (name, origin) not in self._known:
            self._known[name, origin] = sizes(operand(name, _DEEPEST))
        return self._known[name, origin]


def sizes(operand: Any) -> Any:
    """Works out a number or a list from the shapes of a region's values. Returns None if it is no such thing."""
    try:
        return _computed(operand).tolist()
    except (TypeError, ValueError, IndexError, ZeroDivisionError):  # As for arithmetic on `BATCH`.
        return None


def _computed(operand: Any) -> Any:
    match operand:
        case int() | float() | list() | str():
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
        case Term("MatMul", [x, y]) if _shape_of(x)[:-2] == _shape_of(y)[:-2]:
            return [*_shape_of(x)[:-1], _shape_of(y)[-1]]
        # An encoder's mask is refused at run time if it would enlarge the scores.
        case Term("Softmax", [x]) | Term("Add", [x, Outside()]) | Term("Where", [Term("IsNaN"), float(), x]):
            return _shape_of(x)
        case Term("Mul" | "Div", [x, by]) if np.size(_computed(by)) == 1:
            return _shape_of(x)
    raise TypeError
