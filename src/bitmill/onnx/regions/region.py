"""Nodes whose rows all come from one tensor, and so can run as one plan."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from bitmill.graph import operations as ops
from bitmill.graph.operations import Operation, Rows, Width
from bitmill.graph.recording import Graph, grouped_by_input
from bitmill.onnx.graph_view import Node
from bitmill.onnx.regions.terms import Term


class Unsupported(Exception):
    """Says why a node stays with ONNX Runtime."""


class RegionValue(NamedTuple):
    """Rows, in the shape of the region's origin unless `form` says otherwise."""

    rows: Rows
    # "flat": a row for each token of any sequence. "probabilities": the softmax of such rows. "transposed": the
    # columns come before the tokens. "heads": an axis of its own for groups of columns. "groups": those are rows.
    form: str = ""
    group: int = 0  # The columns of each.


class NodeMatrix(NamedTuple):
    node: Node
    read: Callable[[], Any]  # Gives its weights.
    bias: str = ""


@dataclass(eq=False)
class Region:
    origin: str  # Rows of floats, or token ids.
    graph: Graph  # Only for its rows to belong to.
    rows: Rows | None = None  # The origin's, if it is floats.
    rank: int = 0  # That the origin must have, if any.
    nodes: list[Node] = field(default_factory=list)
    values: dict[str, RegionValue] = field(default_factory=dict)
    terms: dict[str, Term] = field(default_factory=dict)
    makers: dict[Rows, Operation] = field(default_factory=dict)  # In order.
    matrices: dict[str, NodeMatrix] = field(default_factory=dict)
    lengths: tuple[str, str] | None = None  # Attention's seqlens_k and total_sequence_length.
    position_ids: str | None = None
    position_axes: int = 0
    fed_tables: tuple[str, str] | None = None  # RoPE's cosines and sines, if they are no constants.
    encoder_heads: int = 0
    mask: str | None = None
    has_weights: bool = False  # That bitmill runs faster. Without any, it is left alone.

    def add(self, kind: type[Operation], inputs: Iterable[Rows], columns: int, *settings: Any) -> Rows:
        rows = self.new_rows(columns)
        self.makers[rows] = kind(tuple(inputs), rows, *settings)
        return rows

    def new_rows(self, columns: int) -> Rows:
        return Rows(self.graph, Width(columns))

    def unscaled(self, rows: Rows) -> tuple[Rows, float]:
        """Returns what these rows are a multiple of, and the factor."""
        match self.makers.get(rows):
            case ops.Activate((x,), function="identity", slope=1, scale=scale):
                return x, scale
        return rows, 1

    def named(self, matrix: NodeMatrix) -> str:
        self.matrices[name := f"matrix {len(self.matrices)}"] = matrix
        return name

    def operations(self, wanted: Iterable[Rows], always: type[Operation]) -> list[Operation]:
        """Lists the operations that lead to `wanted`, or to one of the kind `always`.

        Matrices that share an input are neighbours.
        """
        live = {*wanted, *(rows for rows, maker in self.makers.items() if isinstance(maker, always))}
        for rows in reversed(self.makers):
            if rows in live:
                live.update(self.makers[rows].inputs)
        return grouped_by_input(maker for rows, maker in self.makers.items() if rows in live)
