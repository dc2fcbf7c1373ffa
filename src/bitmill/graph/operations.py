"""The operations that models are made of. Each reads and writes one row for each token of a batch."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from bitmill.kernels.attention.pages import Heads
from bitmill.kernels.rowwise.activation import Activation

if TYPE_CHECKING:
    from bitmill.graph.recording import Graph


class Width:
    """A number of columns. Where a model's settings leave it open, the first weights to meet it settle it."""

    def __init__(self, columns: int | None = None) -> None:
        self._columns = columns
        self._same_as: Width | None = None

    @property
    def columns(self) -> int | None:
        return self._root._columns

    def settle(self, columns: int) -> bool:
        """Whether it is, or can be, this number."""
        self._root._columns = self.columns or columns
        return 0 < columns == self.columns

    def join(self, other: Width) -> None:
        """From now on, the two are one."""
        if other.columns and not self.settle(other.columns):
            raise TypeError(f"Rows of {self.columns} and of {other.columns} columns do not go together.")
        if other._root is not self._root:
            other._root._same_as = self._root

    @property
    def _root(self) -> Width:
        return self._same_as._root if self._same_as else self


@dataclass(frozen=True, eq=False)
class Rows:
    """A value of the graph."""

    graph: Graph = field(repr=False)
    width: Width

    def __add__(self, change: Rows | Scaled) -> Rows:
        return self.graph.add(self, *(change if isinstance(change, Scaled) else (change, 1.0)))

    def __rmul__(self, scale: float) -> Scaled:
        return Scaled(self, scale)


class Scaled(NamedTuple):
    """Rows times a number, on their way to be added."""

    rows: Rows
    scale: float


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # In radians per position, for each pair of a head's dimensions.
    amplitude: float = 1.0

    @property
    def head_size(self) -> int:
        return 2 * len(self.frequencies)


@dataclass(frozen=True, eq=False)
class Operation:
    inputs: tuple[Rows, ...]
    output: Rows


@dataclass(frozen=True, eq=False)
class Embed(Operation):
    """scale * table[token]"""

    table: str
    scale: float


@dataclass(frozen=True, eq=False)
class Linear(Operation):
    """x @ weights.T, plus the tensor `<weights>_bias` if there is one."""

    weights: str


@dataclass(frozen=True, eq=False)
class RmsNorm(Operation):
    """scale * weights * x / sqrt(mean(x * x) + epsilon), over each `group` of columns, or over all."""

    weights: str
    epsilon: float
    group: int | None
    scale: float


@dataclass(frozen=True, eq=False)
class Add(Operation):
    """x + scale * change"""

    scale: float


@dataclass(frozen=True, eq=False)
class Clip(Operation):
    limit: float


@dataclass(frozen=True, eq=False)
class Glu(Operation):
    """activation(gate) * up"""

    activation: Activation


@dataclass(frozen=True, eq=False)
class Rotate(Operation):
    """Turns each head by its token's position."""

    rope: Rope


@dataclass(frozen=True, eq=False)
class Attention(Operation):
    """softmax(scale * q @ k.T) @ v, over the token itself and the earlier ones of its sequence, within a window."""

    heads: Heads
    scale: float
    window: int | None
    sinks: str | None


@dataclass(frozen=True, eq=False)
class Experts(Operation):
    """From x and a router's logits: the weighted sum of the best k experts' down(activation(gate(x)) * up(x)).

    The weights are a softmax over the chosen experts if `normalize`, and otherwise over all.
    """

    stem: str
    activation: Activation
    k: int
    normalize: bool

    @property
    def projections(self) -> list[str]:
        return [f"{self.stem}.{part}" for part in ("gate", "up", "down")]
