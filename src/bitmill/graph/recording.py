"""Records the operations of a forward function."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from itertools import accumulate
from typing import TypeVar

from bitmill.base.errors import FormatError
from bitmill.graph import operations as ops
from bitmill.graph.operations import NGrams, Operation, Rope, Routing, Rows, TargetLayer, Width
from bitmill.graph.roles import Role
from bitmill.kernels.attention.index import Index
from bitmill.kernels.attention.pages import Heads
from bitmill.kernels.recurrent.scan import ScanHeads
from bitmill.kernels.rowwise.activation import Activation

Kind = TypeVar("Kind", bound=Operation)
LOW_RANK = ("_lora_a", "_lora_b")  # What a LoRA's factors add to the name of their matrix.


class Graph:
    """A graph's `stages` are the embedding, each layer, and the output.

    A layer passes on only the residual stream, which its last operation gives. The embedding's stage passes on the
    stream, and may then make more rows for the layers to read.

    Operations name their tensors. Within a layer, the name "q" stands for that layer's "3.q".
    """

    def __init__(
        self,
        source: str,
        tensors: Collection[str],
        *,
        vocabulary: int,
        hidden_size: int,
        context: int,
        epsilon: float,
        is_causal: bool,
        predicts: bool,
    ) -> None:
        self.source = source
        self.vocabulary = vocabulary
        self.hidden_size = hidden_size
        self.context = context
        self.is_causal = is_causal
        self.predicts = predicts  # Whether it ends in the logits of the next token.
        self.stages: list[list[Operation]] = [[]]
        self.roles: dict[str, Role] = {}  # Of its matrices, once it is finished.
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
        return self._record(ops.Embed((), self._rows(self.hidden_size), self._use(table), scale))

    def look_up(self, table: str, columns: int, rows: int) -> Rows:
        return self._record(ops.LookUp((), self._rows(columns), self._use(table), None, rows))

    def input_hidden_states(self, columns: int | None = None) -> Rows:
        return self._record(ops.InputHiddenStates((), self._rows(columns or self.hidden_size)))

    def position_rows(self, table: str, rows: int) -> Rows:
        return self._record(ops.PositionRows((), self._rows(self.hidden_size), self._use(table), rows))

    def merge(self, x: Rows, count: int, *, averages: bool = False) -> Rows:
        return self._record(ops.Merge((x,), self._rows(x.columns * (1 if averages else count)), count, averages))

    def n_grams(self, stem: str, columns: int, *, longest: int, heads_per_length: int, end: int) -> Rows:
        n_grams = NGrams(self._prefix + stem, longest, heads_per_length, end)
        for name in n_grams.tensors:
            self._use(name.removeprefix(self._prefix))
        return self._record(ops.LookUp((), self._rows(columns), self._use(f"{stem}.table"), n_grams))

    def position_embedding(self, x: Rows, table: str, *, by: str, rows: int) -> Rows:
        return self._record(ops.PositionEmbedding((x,), self._like(x), self._use(table), by, rows))

    def split(self, x: Rows, *widths: int) -> list[Rows]:
        x.width.join(Width(sum(widths)))
        starts = zip(accumulate(widths, initial=0), widths, strict=False)
        return [self.slice(x, first, width) for first, width in starts]

    def slice(self, x: Rows, first: int, columns: int) -> Rows:
        assert first + columns <= x.columns
        return self._record(ops.Slice((x,), self._rows(columns), first))

    def concat(self, *parts: Rows, groups: int = 1) -> Rows:
        return self._record(ops.Concat(parts, self._rows(sum(part.columns for part in parts)), groups))

    def repeat(self, x: Rows, columns: int, times: int) -> Rows:
        x.width.join(Width(columns))
        return self.concat(*[x] * times)

    def linear(self, x: Rows, weights: str, columns: int | None = None) -> Rows:
        """Adds any LoRA's product too."""
        y = self._record(ops.MatMul((x,), self._rows(columns), self._use_with_bias(weights)))
        down, up = (weights + suffix for suffix in LOW_RANK)
        return y + self.linear(self.linear(x, down), up) if self.has(down) else y

    def head_linear(self, x: Rows, weights: str, *, heads: int, size: int) -> Rows:
        return self._record(ops.HeadMatMul((x,), self._rows(heads * size), self._use(weights), heads))

    def rms_norm(
        self,
        x: Rows,
        weights: str | None,
        *,
        group: int | None = None,
        groups: int | None = None,
        scale: float = 1,
        epsilon: float | None = None,
    ) -> Rows:
        """Groups of `group` columns share their weights. So many `groups` each have their own."""
        size = x.columns // groups if groups else group
        name = weights and self._use(weights)
        return self._record(
            ops.RmsNorm((x,), self._like(x), name, epsilon or self._epsilon, size, scale, group is not None)
        )

    def layer_norm(self, x: Rows, weights: str) -> Rows:
        return self._record(ops.LayerNorm((x,), self._like(x), self._use_with_bias(weights), self._epsilon))

    def gaussian_top_k(self, x: Rows, cutoff: float) -> Rows:
        return self._record(ops.GaussianTopK((x,), self._like(x), cutoff))

    def add(self, x: Rows, change: Rows, scale: float) -> Rows:
        """Written `x + change`, or `x + scale * change`."""
        return self._record(ops.Add((x, change), self._like(x, change), scale))

    def clip(self, x: Rows, limit: float) -> Rows:
        return self._record(ops.Clip((x,), self._like(x), limit))

    def clamp(self, x: Rows, stem: str) -> Rows:
        return self._record(ops.Clamp((x,), self._like(x), self._use(f"{stem}_min"), self._use(f"{stem}_max")))

    def activate(self, x: Rows, function: str, *, slope: float = 1, scale: float = 1) -> Rows:
        return self._record(ops.Activate((x,), self._like(x), function, slope, scale, None))

    def scale(self, x: Rows, by: float | str) -> Rows:
        """Multiplies by a number, or by a tensor of one."""
        factors = (1.0, self._use(by)) if isinstance(by, str) else (by, None)
        return self._record(ops.Activate((x,), self._like(x), "identity", 1, *factors))

    def glu(self, gate: Rows, up: Rows, activation: Activation) -> Rows:
        return self._record(ops.Glu((gate, up), self._like(gate, up), activation))

    def gate(self, x: Rows, gate: Rows, function: str) -> Rows:
        """x * function(gate)"""
        return self.glu(gate, x, Activation(function))

    def weigh(self, x: Rows, gains: Rows) -> Rows:
        return self._record(ops.Weigh((x, gains), self._like(x)))

    def dot(self, x: Rows, other: Rows, *, groups: int) -> Rows:
        x.width.join(other.width)
        return self._record(ops.Dot((x, other), self._rows(groups)))

    def rope(self, x: Rows, rope: Rope) -> Rows:
        return self._record(ops.ApplyRope((x,), self._like(x), rope))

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
        index: tuple[Index, Rows, Rows] | None = None,
        bias: str | None = None,
        buckets: tuple[int, ...] = (),
        softcap: float = 0,
    ) -> Rows:
        """`index` comes with its own q and k. All layers share the tensor `bias`."""
        q.width.join(Width(heads.queries * heads.size))
        k.width.join(Width(heads.kv_heads * heads.size))
        v.width.join(Width(heads.kv_heads * heads.value_size))
        operation = ops.Attention(
            (q, k, v, *(index[1:] if index else ())),
            self._rows(heads.queries * heads.value_size),
            heads,
            heads.size**-0.5 if scale is None else scale,
            window,
            sinks and self._use(sinks),
            index=index[0] if index else None,
            bias=bias and self._use(bias, in_layer=False),
            buckets=buckets,
            softcap=softcap,
        )
        return self._record(operation)

    def attention_again(self, q: Rows, layer: int) -> Rows:
        """Records attention with new queries, on an earlier layer's keys and values."""
        source = self.attention_of(layer)
        q.width.join(source.inputs[0].width)
        output = self._like(source.output)
        return self._record(ops.Attention((q,), output, source.heads, source.scale, source.window, source=source))

    def attention_on_target(self, q: Rows, queries: int, target: "Graph", layer: int) -> Rows:
        """Records a drafter's attention, with so many heads, on the keys and values of one of its target's layers."""
        source = target.attention_of(layer)
        heads = replace(source.heads, queries=queries)
        if queries % heads.kv_heads:
            raise self.refuse(f"its {queries} heads do not go with the model's {heads.kv_heads} KV heads.")
        q.width.join(Width(queries * heads.size))
        output = self._rows(queries * heads.value_size)
        return self._record(ops.Attention((q,), output, heads, source.scale, source.window, source=TargetLayer(layer)))

    def convolve(
        self, x: Rows, weights: str | None, *, taps: int, dilation: int = 1, function: str = "identity"
    ) -> Rows:
        name = weights and self._use_with_bias(weights)
        return self._record(ops.Convolve((x,), self._like(x), name, taps, dilation, function))

    def delta_net(self, q: Rows, k: Rows, v: Rows, dt: Rows, beta: Rows, heads: ScanHeads) -> Rows:
        """Records gated DeltaNet. Its A and dt_bias are the tensors "rates" and "time_step_bias"."""
        return self._scan((q, k, v, dt, beta), heads, None, (0, math.inf))

    def mamba(self, x: Rows, b: Rows, c: Rows, dt: Rows, heads: ScanHeads, limits: tuple[float, float]) -> Rows:
        """Mamba-2. Its A, dt_bias and D are the tensors "rates", "time_step_bias" and "skips"."""
        return self._scan((c, b, x, dt), heads, self._use("skips"), limits)

    def experts(self, x: Rows, logits: Rows, activation: Activation, routing: Routing, *, gated: bool = True) -> Rows:
        """Records a mixture with the tensors under `experts`, and any `selection_bias` and `expert_gains`."""
        bias, gains = (self._use(name) if self.has(name) else None for name in ("selection_bias", "expert_gains"))
        stem = self._prefix + "experts"
        operation = ops.Experts((x, logits), self._like(x), stem, activation, routing, gated, bias, gains)
        for name in operation.projections:
            self._use_with_bias(name.removeprefix(self._prefix))
        return self._record(operation)

    def finish(self, role_of: Callable[[str], Role | None]) -> None:
        """Refuses a tensor that was not used, and a matrix whose role the family does not state."""
        if any(name.endswith(LOW_RANK) for name in self._tensors):
            self.stages = list(map(grouped_by_input, self.stages))
        matrices = [each.table for each in self.all_of(ops.Embed)]
        matrices += [each.weights for each in self.operations if isinstance(each, ops.MatMul | ops.HeadMatMul)]
        matrices += [name for each in self.all_of(ops.Experts) for name in each.projections]
        self.roles = {name: role for name in matrices if (role := role_of(name))}
        if unknown := self._unused | (set(matrices) - self.roles.keys()):
            raise self.refuse(f"this architecture has no place for the tensor {min(unknown)}, so it would run wrongly.")

    # For those who read it

    @property
    def layer_stages(self) -> list[list[Operation]]:
        return self.stages[1:-1]

    @property
    def operations(self) -> list[Operation]:
        return [operation for stage in self.stages for operation in stage]

    def all_of(self, kind: type[Kind]) -> list[Kind]:
        return [operation for operation in self.operations if isinstance(operation, kind)]

    def attention_of(self, layer: int) -> ops.Attention:
        (attention,) = (each for each in self.stages[1 + layer] if isinstance(each, ops.Attention))
        return attention

    @property
    def passed_on(self) -> list[Rows]:
        """What the layers get from the embedding's stage: the stream, and any more."""
        read = {rows for stage in self.stages[1:] for operation in stage for rows in operation.inputs}
        return [operation.output for operation in self.stages[0] if operation.output in read]

    @property
    def streams(self) -> list[Rows]:
        """The residual stream before each layer, and after the last."""
        return [self.passed_on[0], *(stage[-1].output for stage in self.layer_stages)]

    @property
    def output(self) -> Rows:
        return self.stages[-1][-1].output

    @property
    def embedding(self) -> ops.Embed:
        embedding = self.stages[0][0]
        assert isinstance(embedding, ops.Embed)
        return embedding

    @property
    def head(self) -> ops.MatMul | None:
        matrices = [each for each in self.stages[-1] if isinstance(each, ops.MatMul)]
        return matrices[-1] if self.predicts else None

    @property
    def is_tied(self) -> bool:
        return self.head is not None and self.head.weights == self.embedding.table

    def refuse(self, problem: str) -> FormatError:
        return FormatError(f"{self.source}: {problem}")

    def _scan(self, inputs: tuple[Rows, ...], heads: ScanHeads, D: str | None, limits: tuple[float, float]) -> Rows:
        widths = [heads.key_heads * heads.key_size] * 2 + [heads.value_heads * heads.value_size]
        for rows, columns in zip(inputs, [*widths, heads.value_heads, heads.value_heads], strict=False):
            rows.width.join(Width(columns))
        names = (self._use("rates"), self._use("time_step_bias"), D)
        return self._record(ops.Scan(inputs, self._like(inputs[2]), heads, *names, limits))

    def _record(self, operation: Operation) -> Rows:
        self.stages[-1].append(operation)
        return operation.output

    def _rows(self, columns: int | None = None) -> Rows:
        return Rows(self, Width(columns))

    def _like(self, first: Rows, *others: Rows) -> Rows:
        for other in others:
            first.width.join(other.width)
        return Rows(self, first.width)

    def _use(self, name: str, *, in_layer: bool = True) -> str:
        full_name = self._prefix + name if in_layer else name
        if full_name not in self._tensors:
            raise self.refuse(f"the tensor for {full_name} is missing.")
        self._unused.discard(full_name)
        return full_name

    def _use_with_bias(self, name: str) -> str:
        self._unused.discard(f"{self._prefix}{name}_bias")
        return self._use(name)


def grouped_by_input(operations: Iterable[Operation]) -> list[Operation]:
    """Makes neighbours of the matrices that share an input, so that they become one step."""
    together: dict[object, list[Operation]] = {}
    for operation in operations:
        together.setdefault(operation.inputs if isinstance(operation, ops.MatMul) else operation, []).append(operation)
    return [operation for group in together.values() for operation in group]
