"""Records the operations of a forward function."""

from collections.abc import Collection, Iterator
from typing import TypeVar

from bitmill.formats.errors import FormatError
from bitmill.graph import operations
from bitmill.graph.operations import Operation, Rope, Rows, Width
from bitmill.kernels.attention.pages import Heads
from bitmill.kernels.rowwise.activation import Activation

Kind = TypeVar("Kind", bound=Operation)


class Graph:
    """Its `stages` are the embedding, each layer, and the output. Only the residual stream passes between them.

    Operations name their tensors. Within a layer, the name "q" stands for that layer's "3.q".
    """

    def __init__(
        self, source: str, tensors: Collection[str], *, vocabulary: int, hidden_size: int, context: int, epsilon: float
    ) -> None:
        self.source = source
        self.vocabulary = vocabulary
        self.hidden_size = hidden_size
        self.context = context
        self.stages: list[list[Operation]] = [[]]
        self._epsilon = epsilon
        self._tensors = frozenset(tensors)
        self._unused = set(tensors)
        self._prefix = ""

    # For a forward function

    def layers(self, count: int) -> Iterator[int]:
        for layer in range(count):
            self.stages.append([])
            self._prefix = f"{layer}."
            yield layer
        self.stages.append([])
        self._prefix = ""

    def has(self, name: str) -> bool:
        return self._prefix + name in self._tensors

    def embed(self, table: str, *, scale: float = 1) -> Rows:
        return self._record(operations.Embed((), self._rows(self.hidden_size), self._use(table), scale))

    def linear(self, x: Rows, weights: str) -> Rows:
        return self._record(operations.Linear((x,), self._rows(), self._use_with_bias(weights)))

    def rms_norm(self, x: Rows, weights: str, *, group: int | None = None, scale: float = 1) -> Rows:
        return self._record(operations.RmsNorm((x,), self._like(x), self._use(weights), self._epsilon, group, scale))

    def add(self, x: Rows, change: Rows, scale: float) -> Rows:
        """Written `x + change`, or `x + scale * change`."""
        return self._record(operations.Add((x, change), self._like(x, change), scale))

    def clip(self, x: Rows, limit: float) -> Rows:
        return self._record(operations.Clip((x,), self._like(x), limit))

    def glu(self, gate: Rows, up: Rows, activation: Activation) -> Rows:
        return self._record(operations.Glu((gate, up), self._like(gate, up), activation))

    def rope(self, x: Rows, rope: Rope) -> Rows:
        return self._record(operations.Rotate((x,), self._like(x), rope))

    def attention(
        self,
        q: Rows,
        k: Rows,
        v: Rows,
        heads: Heads,
        *,
        window: int | None = None,
        scale: float | None = None,
        sinks: str | None = None,
    ) -> Rows:
        for rows, count in ((q, heads.queries), (k, heads.kv_heads), (v, heads.kv_heads)):
            rows.width.join(Width(count * heads.size))
        scale = heads.size**-0.5 if scale is None else scale
        sinks = sinks and self._use(sinks)
        return self._record(operations.Attention((q, k, v), self._like(q), heads, scale, window, sinks))

    def experts(self, x: Rows, logits: Rows, stem: str, activation: Activation, *, k: int, normalize: bool) -> Rows:
        for part in ("gate", "up", "down"):
            self._use_with_bias(f"{stem}.{part}")
        operation = operations.Experts((x, logits), self._like(x), self._prefix + stem, activation, k, normalize)
        return self._record(operation)

    def finish(self, logits: Rows) -> None:
        logits.width.join(Width(self.vocabulary))
        self.stages[0][-1].output.width.join(self.stages[-1][-1].inputs[0].width)
        if self._unused:
            raise self.refuse(
                f"this architecture has no place for the tensor {min(self._unused)}, so it would run wrongly."
            )

    # For those who read it

    @property
    def layer_stages(self) -> list[list[Operation]]:
        return self.stages[1:-1]

    def all_of(self, kind: type[Kind]) -> list[Kind]:
        return [operation for stage in self.stages for operation in stage if isinstance(operation, kind)]

    @property
    def embedding(self) -> operations.Embed:
        (embedding,) = self.stages[0]
        assert isinstance(embedding, operations.Embed)
        return embedding

    @property
    def head(self) -> operations.Linear:
        head = self.stages[-1][-1]
        assert isinstance(head, operations.Linear)
        return head

    @property
    def is_tied(self) -> bool:
        return self.head.weights == self.embedding.table

    def refuse(self, problem: str) -> FormatError:
        return FormatError(f"{self.source}: {problem}")

    def _record(self, operation: Operation) -> Rows:
        self.stages[-1].append(operation)
        return operation.output

    def _rows(self, columns: int | None = None) -> Rows:
        return Rows(self, Width(columns))

    def _like(self, first: Rows, *others: Rows) -> Rows:
        for other in others:
            first.width.join(other.width)
        return Rows(self, first.width)

    def _use(self, name: str) -> str:
        if not self.has(name):
            raise self.refuse(f"the tensor for {self._prefix}{name} is missing.")
        self._unused.discard(self._prefix + name)
        return self._prefix + name

    def _use_with_bias(self, name: str) -> str:
        self._unused.discard(f"{self._prefix}{name}_bias")
        return self._use(name)
