"""What ONNX Runtime's operators do, where bitmill's own operations do it differently."""

from dataclasses import dataclass
from typing import Any

from bitmill.graph.operations import Operation
from bitmill.kernels.attention.pages import Heads
from bitmill.kernels.recurrent.scan import ScanHeads
from bitmill.onnx.graph_view import Node

HEAD_MULTIPLE = 8  # Of the size of attention's heads.


@dataclass(frozen=True, eq=False)
class Gather(Operation):
    """A table's row for each id. A negative id counts from the end, and one that is out of range gives zeros."""

    table: str


@dataclass(frozen=True)
class RopeTables:
    cosines: str  # [position][pair]
    sines: str
    by_ids: bool  # Whether positions are an input of the graph, and not places in the cache.
    axes: tuple[int, ...] = ()  # For M-RoPE: the axis of the position ids that each pair follows.


@dataclass(frozen=True, eq=False)
class TableRope(Operation):
    """RoPE, from tables."""

    angles: RopeTables
    head_size: int
    interleaved: bool  # Whether neighbours rotate together, and not halves.


@dataclass(frozen=True, eq=False)
class BiasedLayerNorm(Operation):
    weights: str
    epsilon: float
    bias: str | None


@dataclass(frozen=True, eq=False)
class Bidirectional(Operation):
    """An encoder's attention of q, k and v."""

    head_size: int
    scale: float
    is_masked: bool


@dataclass(frozen=True, eq=False)
class Stateful(Operation):
    """An operation on tensors that the host holds from one run to the next."""

    past: tuple[str, ...]
    present: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class GroupQuery(Stateful):
    """Causal attention of q, k and v, on a cache of keys and one of values."""

    heads: Heads
    scale: float
    window: int | None
    softcap: float
    sinks: str | None
    evicts: bool  # Whether its caches drop what has left the window.
    cache_bits: int
    cache_scales: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Recurrence(Stateful):
    shape: tuple[int, ...]  # Of one sequence's state.


@dataclass(frozen=True, eq=False)
class CausalConv(Recurrence):
    weights: str
    bias: str | None
    function: str


@dataclass(frozen=True, eq=False)
class DeltaRule(Recurrence):
    """Gated DeltaNet, from the inputs of `Scan`."""

    heads: ScanHeads
    A: str
    dt_bias: str


@dataclass(frozen=True, eq=False)
class MoeNode(Operation):
    """A QMoE or MoE node, from its input and its router's logits."""

    node: Node
    constants: dict[str, str]  # By the operator's names for them.
    attributes: dict[str, Any]
    by_sigmoids: bool = False  # Whether they take the place of the node's own softmax.
    bias: str | None = None  # What is added to those, to choose the experts.
