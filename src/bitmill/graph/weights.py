"""A graph's tensors, checked against it and packed for the kernels."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitmill.base import checks
from bitmill.base.errors import FormatError
from bitmill.graph import operations as ops
from bitmill.graph.operations import Operation, Width
from bitmill.graph.recording import Graph
from bitmill.graph.tables import Table
from bitmill.graph.tensors import LazyTensors
from bitmill.kernels.experts.mixture import Mixture
from bitmill.kernels.matmul.packed import Packed, pack
from bitmill.ops import arrays
from bitmill.ops.choice import nearest_kernel, table_kernel
from bitmill.ops.moe import make_mixture
from bitmill.quant.floats import Floats
from bitmill.quant.quantized import Quantized


class Weights:
    """A model's tensors, by the names that operations give."""

    def __init__(self) -> None:
        self.vectors: dict[str, Floats] = {}
        self.matrices: dict[str, Packed] = {}
        self.mixtures: dict[str, Mixture] = {}
        self.tables: dict[str, Table] = {}
        self.integers: dict[str, NDArray[np.int64]] = {}

    @property
    def stacks(self) -> list[Packed]:
        """Gives every matrix, and every stack of experts."""
        return [*self.matrices.values(), *(stack for mixture in self.mixtures.values() for stack in mixture.stacks)]

    @property
    def nbytes(self) -> int:
        return sum(stack.nbytes for stack in self.stacks)

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.nbytes / sum(len(stack) * stack.outputs * stack.inputs for stack in self.stacks)

    @property
    def expert_bytes(self) -> int:
        return sum(stack.nbytes for mixture in self.mixtures.values() for stack in mixture.stacks)

    def update(self, more: "Weights") -> None:
        self.vectors |= more.vectors
        self.matrices |= more.matrices
        self.mixtures |= more.mixtures
        self.tables |= more.tables
        self.integers |= more.integers

    def load(self, graph: Graph, operations: Iterable[Operation], tensors: LazyTensors, kernel: str) -> "Weights":
        """Adds what these operations need."""
        reader = _Reader(self, graph, tensors, kernel)
        for operation in operations:
            reader.read(operation)
        return self


class _Reader:
    def __init__(self, weights: Weights, graph: Graph, tensors: LazyTensors, kernel: str) -> None:
        self._weights = weights
        self._graph = graph
        self._tensors = tensors
        self._kernel = kernel

    def read(self, operation: Operation) -> None:
        graph = self._graph
        output = operation.output
        match operation:
            case ops.Embed(table=name) if name not in self._weights.matrices:
                self._matrix(name, Width(graph.vocabulary), output.width, table_kernel)
                if self._weights.matrices[name].order is not None:
                    raise graph.refuse(f"the tensor for {name} does not fit: an embedding cannot have a g_idx.")
            case ops.MatMul((x,), weights=name) if name not in self._weights.matrices:
                self._matrix(name, output.width, x.width, table_kernel if operation is graph.head else nearest_kernel)
            case ops.HeadMatMul():
                self._stack(operation)
            case ops.LookUp():
                self._table(operation)
            case ops.PositionEmbedding(table=name) | ops.PositionRows(table=name):
                self._floats(name, operation.rows, output.columns)
            case ops.RmsNorm(weights=str(name)):
                self._floats(name, (operation.shares_weights and operation.group) or output.columns)
            case ops.LayerNorm(weights=name):
                self._floats(name, output.columns)
                self._floats(f"{name}_bias" if f"{name}_bias" in self._tensors else None, output.columns)
            case ops.Activate(gain=name):
                self._floats(name, 1)
            case ops.Clamp():
                self._floats(operation.low, 1)
                self._floats(operation.high, 1)
            case ops.Attention(heads=heads):
                self._floats(operation.sinks, heads.queries)
                self._floats(operation.bias, max(operation.buckets, default=0) + 1, heads.queries)
            case ops.Convolve(weights=str(name)):
                self._floats(name, output.columns, operation.taps)
                self._floats(f"{name}_bias" if f"{name}_bias" in self._tensors else None, output.columns)
            case ops.Scan(heads=scan_heads):
                for each in (operation.A, operation.dt_bias, operation.D):
                    self._floats(each, scan_heads.value_heads)
            case ops.Experts():
                self._mixture(operation)

    def _floats(self, name: str | None, *shape: int) -> None:
        if name is not None:
            with _blaming(self._graph, name):
                floats = checks.finite_float32(name, _as_floats(self._tensors[name]()))
                checks.require_shape(name, floats, shape, "by the model's settings")
                self._weights.vectors[name] = np.array(floats, order="C")

    def _matrix(self, name: str, outputs: Width, inputs: Width, choose: Callable[[Quantized, str], str]) -> None:
        with _blaming(self._graph, name):
            weights = arrays.weights(name, self._tensors[name]()).narrowed()
            needed = f"[{outputs.columns or 'N'}, {inputs.columns or 'K'}]"
            if len(weights.shape) != 2 or not (outputs.settle(weights.shape[0]) and inputs.settle(weights.shape[1])):
                raise ValueError(f"it has shape {list(weights.shape)}, where the settings need {needed}.")
            bias = arrays.bias(f"{name}_bias", _bias(self._tensors, name), weights.shape[:1])
            self._weights.matrices[name] = pack(weights, bias, choose(weights, self._kernel))

    def _stack(self, operation: ops.HeadMatMul) -> None:
        name = operation.weights
        heads = operation.heads
        needed = [heads, operation.output.columns // heads, operation.inputs[0].columns // heads]
        with _blaming(self._graph, name):
            weights = arrays.weights(name, self._tensors[name]()).narrowed()
            if list(weights.shape) != needed:
                raise ValueError(f"it has shape {list(weights.shape)}, where the settings need {needed}.")
            self._weights.matrices[name] = pack(weights, None, nearest_kernel(weights, self._kernel))

    def _mixture(self, operation: ops.Experts) -> None:
        routing = operation.routing
        x, logits = operation.inputs
        with _blaming(self._graph, operation.stem):
            *gate, up, down = (
                (_any(self._tensors, name), _bias(self._tensors, name)) for name in operation.projections
            )
            mixture = make_mixture(
                gate[0] if gate else (None, None), up, down, operation.activation, self._kernel, nearest_kernel
            )
            experts = mixture.experts
            fits = x.width.settle(mixture.hidden_size) and logits.width.settle(experts) and not experts % routing.groups
            if not fits or not 1 <= routing.k <= experts // routing.groups * routing.top_groups:
                raise ValueError("its experts do not fit hidden_size, their router, n_group and num_experts_per_tok.")
        self._weights.mixtures[operation.stem] = mixture
        self._floats(operation.selection_bias, experts)
        self._floats(operation.gains, experts)

    def _table(self, operation: ops.LookUp) -> None:
        n_grams = operation.n_grams
        rows = operation.rows
        with _blaming(self._graph, operation.table):
            if n_grams:
                for name, count in zip(n_grams.tensors, (n_grams.longest, n_grams.heads, n_grams.heads), strict=True):
                    self._weights.integers[name] = np.asarray(self._tensors[name]()).astype(np.int64, casting="safe")
                    checks.require_shape(name, self._weights.integers[name], (count,), "by the model's settings")
                _, sizes, offsets = (self._weights.integers[name].tolist() for name in n_grams.tensors)
                if min(sizes) < 1 or min(offsets) < 0:
                    raise ValueError("its heads' sizes must be positive, and their offsets not negative.")
                rows = max(map(sum, zip(sizes, offsets, strict=True)))
            table = self._tensors[operation.table]()
            columns = operation.output.columns / (n_grams.heads if n_grams else 1)
            if not isinstance(table, Table) or table.shape[0] < rows or table.shape[1] != columns:
                raise ValueError(f"the settings need a table of {rows} rows of {columns:g}.")
            self._weights.tables[operation.table] = table


def _any(tensors: LazyTensors, name: str) -> Any:
    return tensors[name]()


def _bias(tensors: LazyTensors, name: str) -> Any:
    return _as_floats(tensors[f"{name}_bias"]()) if f"{name}_bias" in tensors else None


def _as_floats(tensor: Any) -> Any:
    return tensor.dequantize() if isinstance(tensor, Quantized) else tensor


@contextmanager
def _blaming(graph: Graph, name: str) -> Iterator[None]:
    try:
        yield
    except FormatError:
        raise
    except (ValueError, TypeError) as error:
        raise graph.refuse(f"the tensor for {name} does not fit: {error}") from None
