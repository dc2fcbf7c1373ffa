"""A graph's tensors, checked against it and packed for the kernels."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from bitmill import checks
from bitmill.formats.errors import FormatError
from bitmill.formats.lazy import LazyTensors
from bitmill.graph.operations import Attention, Embed, Experts, Linear, Operation, RmsNorm, Width
from bitmill.graph.recording import Graph
from bitmill.kernels.experts.mixture import Mixture
from bitmill.kernels.matmul.packed import Packed, pack
from bitmill.ops import arrays
from bitmill.ops.choice import nearest_kernel
from bitmill.ops.moe import make_mixture
from bitmill.quant.floats import Floats
from bitmill.quant.quantized import Quantized


class Weights:
    """By the names that operations give."""

    def __init__(self) -> None:
        self.vectors: dict[str, Floats] = {}
        self.matrices: dict[str, Packed] = {}
        self.mixtures: dict[str, Mixture] = {}

    @property
    def stacks(self) -> list[Packed]:
        """Every matrix, and every stack of experts."""
        return [*self.matrices.values(), *(stack for mixture in self.mixtures.values() for stack in mixture.stacks)]

    @property
    def nbytes(self) -> int:
        return sum(stack.nbytes for stack in self.stacks)

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.nbytes / sum(len(stack) * stack.outputs * stack.inputs for stack in self.stacks)

    def update(self, more: "Weights") -> None:
        self.vectors |= more.vectors
        self.matrices |= more.matrices
        self.mixtures |= more.mixtures

    def load(self, graph: Graph, operations: Iterable[Operation], tensors: LazyTensors, kernel: str) -> "Weights":
        """Adds what these operations need."""
        # A table's rows must be found again, which `lut`'s bit planes do not allow.
        table_kernel = "float" if kernel == "float" else "dot"
        for operation in operations:
            output = operation.output.width
            match operation:
                case Embed(table=name):
                    with _blaming(graph, name):
                        self.matrices[name] = _matrix(tensors, name, Width(graph.vocabulary), output, table_kernel)
                        if self.matrices[name].order is not None:
                            raise ValueError("an embedding cannot have a g_idx.")
                case Linear((x,), weights=name) if name not in self.matrices:
                    with _blaming(graph, name):
                        own_kernel = table_kernel if operation is graph.head else kernel
                        self.matrices[name] = _matrix(tensors, name, output, x.width, own_kernel)
                case RmsNorm(weights=name):
                    with _blaming(graph, name):
                        self.vectors[name] = _vector(tensors, name, operation.group or output.columns or 0)
                case Attention(sinks=str(name)):
                    with _blaming(graph, name):
                        self.vectors[name] = _vector(tensors, name, operation.heads.queries)
                case Experts(stem=name):
                    with _blaming(graph, name):
                        self.mixtures[name] = _mixture(tensors, operation, kernel)
        return self


def _vector(tensors: LazyTensors, name: str, length: int) -> Floats:
    floats = checks.finite_float32(name, _as_floats(tensors[name]()))
    checks.require_shape(name, floats, (length,), "by the model's settings")
    return floats


def _matrix(tensors: LazyTensors, name: str, outputs: Width, inputs: Width, kernel: str) -> Packed:
    weights = arrays.weights(name, tensors[name]()).narrowed()
    needed = f"[{outputs.columns or 'N'}, {inputs.columns or 'K'}]"
    if len(weights.shape) != 2 or not (outputs.settle(weights.shape[0]) and inputs.settle(weights.shape[1])):
        raise ValueError(f"it has shape {list(weights.shape)}, where the settings need {needed}.")
    bias = arrays.bias(f"{name}_bias", _bias(tensors, name), weights.shape[:1])
    return pack(weights, bias, nearest_kernel(weights, kernel))


def _mixture(tensors: LazyTensors, operation: Experts, kernel: str) -> Mixture:
    gate, up, down = ((tensors[name](), _bias(tensors, name)) for name in operation.projections)
    mixture = make_mixture(gate, up, down, operation.activation, kernel, nearest_kernel)
    x, logits = operation.inputs
    fits = x.width.settle(mixture.hidden_size) and logits.width.settle(mixture.experts)
    if not fits or not 1 <= operation.k <= mixture.experts:
        raise ValueError("its experts do not fit hidden_size, their router and num_experts_per_tok.")
    return mixture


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
