"""The operations that models are made of. Each reads and writes one row for each token of a batch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from bitmill.kernels.attention.index import Index
from bitmill.kernels.attention.pages import Heads
from bitmill.kernels.recurrent.scan import ScanHeads
from bitmill.kernels.rowwise.activation import Activation

if TYPE_CHECKING:
    from bitmill.graph.recording import Graph
    from bitmill.runtime.step import Step


class Width:
    """A number of columns. Where a model's settings leave it open, the first weights to meet it settle it."""

    def __init__(self, columns: int | None = None) -> None:
        self.own_columns = columns
        self.same_as: Width | None = None

    @property
    def columns(self) -> int | None:
        return self.root.own_columns

    def settle(self, columns: int) -> bool:
        """Whether it is, or can be, this number."""
        self.root.own_columns = self.columns or columns
        return 0 < columns == self.columns

    def join(self, other: Width) -> None:
        """Makes two widths one from now on."""
        if other.columns and not self.settle(other.columns):
            raise TypeError(f"Rows of {self.columns} and of {other.columns} columns do not go together.")
        if other.root is not self.root:
            other.root.same_as = self.root

    @property
    def root(self) -> Width:
        return self.same_as.root if self.same_as else self


@dataclass(frozen=True, eq=False)
class Rows:
    """A value of the graph."""

    graph: Graph = field(repr=False)
    width: Width

    @property
    def columns(self) -> int:
        """The number of columns, once the settings or the weights have settled it."""
        assert self.width.columns
        return self.width.columns

    def __mul__(self, other: Rows) -> Rows:
        return self.graph.glu(self, other, Activation("identity"))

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
    head_size: int
    frequencies: tuple[float, ...]  # In radians per position, for each pair among a head's first dimensions.
    amplitude: float = 1.0
    delay: int = 0  # A token is rotated as if it stood so many positions earlier.
    growth: float = 0.0  # The amplitude is multiplied by 1 + growth * ln(1 + position // period).
    period: int = 1
    axes: tuple[int, ...] = ()  # For M-RoPE: whether each pair follows time, height or width.
    settings: Mapping[str, Any] = field(default_factory=dict, compare=False)  # That it was read from, for an export.

    @property
    def dimensions(self) -> int:
        return 2 * len(self.frequencies)


@dataclass(frozen=True)
class Routing:
    """The arguments of `route`."""

    k: int
    normalize: bool = True
    scoring: str = "softmax"
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0


@dataclass(frozen=True)
class NGrams:
    """For each length from 2 to `longest`, so many heads hash the tokens that end here to a row of a table.

    row = offsets[head] + (XOR over i below the length of  token[t - i] * multipliers[i]) % sizes[head]
    """

    stem: str  # Of the names of those three tensors.
    longest: int
    heads_per_length: int
    end: int  # Tokens from this one back, and those before the start, count as this one.

    @property
    def heads(self) -> int:
        return (self.longest - 1) * self.heads_per_length

    @property
    def tensors(self) -> list[str]:
        return [f"{self.stem}.{part}" for part in ("multipliers", "sizes", "offsets")]


class TargetLayer(NamedTuple):
    """A layer of the model that a drafter drafts for."""

    layer: int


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
class LookUp(Operation):
    """The token's row of a table that stays in its file, or the rows of its n-grams side by side."""

    table: str
    n_grams: NGrams | None
    rows: int = 0  # Without n-grams. Tokens from this one on take the first row.


@dataclass(frozen=True, eq=False)
class InputHiddenStates(Operation):
    """Rows that the caller gives: for a multi-token head, the hidden state that each token was drawn from."""


@dataclass(frozen=True, eq=False)
class PositionRows(InputHiddenStates):
    """A vision tower's learned embedding of each patch's position, which the caller takes from a table."""

    table: str
    rows: int


@dataclass(frozen=True, eq=False)
class Merge(Operation):
    """In a vision tower, so many rows in turn become one: side by side, or their mean."""

    count: int
    averages: bool


@dataclass(frozen=True, eq=False)
class Foreign(Operation):
    """What a host's graph needs, and no family does."""

    steps: Callable[..., list[Step]]  # From the places of its output and its inputs.


@dataclass(frozen=True, eq=False)
class PositionEmbedding(Operation):
    """x + table[the token's position, or its type]"""

    table: str
    by: str
    rows: int


@dataclass(frozen=True, eq=False)
class Slice(Operation):
    """Takes some of x's columns, from `first` on."""

    first: int


@dataclass(frozen=True, eq=False)
class GroupSlice(Operation):
    """Takes some columns of each of so many groups, from `first` on."""

    first: int
    groups: int


@dataclass(frozen=True, eq=False)
class Concat(Operation):
    """Each of so many groups of columns is that group of every input in turn."""

    groups: int


@dataclass(frozen=True, eq=False)
class HeadMatMul(Operation):
    """x[head] @ weights[head].T"""

    weights: str
    heads: int


@dataclass(frozen=True, eq=False)
class MatMul(Operation):
    """x @ weights.T, plus the tensor `<weights>_bias` if there is one."""

    weights: str


@dataclass(frozen=True, eq=False)
class RmsNorm(Operation):
    """scale * weights * x / sqrt(mean(x * x) + epsilon), over each `group` of columns, or over all."""

    weights: str | None
    epsilon: float
    group: int | None
    scale: float
    shares_weights: bool  # Among its groups.


@dataclass(frozen=True, eq=False)
class LayerNorm(Operation):
    weights: str
    epsilon: float


@dataclass(frozen=True, eq=False)
class GaussianTopK(Operation):
    """relu(x - mean(x) - cutoff * the standard deviation of x)"""

    cutoff: float


@dataclass(frozen=True, eq=False)
class Activate(Operation):
    """scale * function(slope * x). `gain` names a tensor of one number, which multiplies the scale."""

    function: str
    slope: float
    scale: float
    gain: str | None


@dataclass(frozen=True, eq=False)
class Weigh(Operation):
    """Takes x and gains, and multiplies each group of x's columns by its own gain."""


@dataclass(frozen=True, eq=False)
class Dot(Operation):
    """The dot product of each group of columns in two inputs."""


@dataclass(frozen=True, eq=False)
class Add(Operation):
    """x + scale * change"""

    scale: float


@dataclass(frozen=True, eq=False)
class Clip(Operation):
    limit: float


@dataclass(frozen=True, eq=False)
class Clamp(Operation):
    """Keeps x between two tensors of one number."""

    low: str
    high: str


@dataclass(frozen=True, eq=False)
class Glu(Operation):
    """activation(gate) * up"""

    activation: Activation


@dataclass(frozen=True, eq=False)
class ApplyRope(Operation):
    """RoPE: each head is rotated by its token's position."""

    rope: Rope


@dataclass(frozen=True, eq=False)
class Attention(Operation):
    """softmax(scale * q @ k.T) @ v, over the token itself and the earlier ones of its sequence, within a window.

    In an encoder, it is over the sequence's tokens that are less than a window away.
    Its inputs are q, k and v, and then the index's q and k.
    With a `source` it has only q, and reads the keys and values that the source has cached.
    """

    heads: Heads
    scale: float
    window: int | None
    sinks: str | None = None
    source: Attention | TargetLayer | None = None
    index: Index | None = None
    bias: str | None = None  # A score's, as [bucket][head].
    buckets: tuple[int, ...] = ()  # For each position of a key less that of a query, from minus the context on.
    softcap: float = 0.0  # Scores become softcap * tanh(score / softcap).


@dataclass(frozen=True, eq=False)
class Recurrent(Operation):
    """An operation with a state in each sequence, which every token changes."""


@dataclass(frozen=True, eq=False)
class Convolve(Recurrent):
    """function(each column's weighted sum over the latest tokens + `<weights>_bias`). With no weights, the mean."""

    weights: str | None
    taps: int
    dilation: int
    function: str


@dataclass(frozen=True, eq=False)
class Scan(Recurrent):
    """A recurrent scan: Mamba-2 from q, k, v and dt, or gated DeltaNet from those and beta, with no D."""

    heads: ScanHeads
    A: str
    dt_bias: str
    D: str | None
    limits: tuple[float, float]  # Of dt.


@dataclass(frozen=True, eq=False)
class Experts(Operation):
    """Takes x and a router's logits, and sums the chosen experts' weighted down(activation(gate(x)) * up(x)).

    Experts with no gate give down(activation(up(x))).
    """

    stem: str
    activation: Activation
    routing: Routing
    is_gated: bool
    selection_bias: str | None
    gains: str | None

    @property
    def projections(self) -> list[str]:
        return [f"{self.stem}.{part}" for part in ("gate", "up", "down") if self.is_gated or part != "gate"]
