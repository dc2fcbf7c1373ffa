"""Hands a checkpoint's tensors to the decoder: checked, packed, and each of them once."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from bitmill import checks
from bitmill.formats.errors import FormatError
from bitmill.kernels.experts.mixture import Mixture
from bitmill.kernels.matmul.packed import Packed, pack
from bitmill.kernels.rowwise.activation import Activation
from bitmill.llm.checkpoint import Checkpoint
from bitmill.ops import arrays
from bitmill.ops.choice import nearest_kernel
from bitmill.ops.moe import make_mixture
from bitmill.quant.floats import Floats
from bitmill.quant.quantized import Quantized

Part = TypeVar("Part")


class Parts:
    """It pickles as what it has handed out, which a second decoder can then take."""

    def __init__(self, checkpoint: Checkpoint, kernel: str, *, keeps: bool = False) -> None:
        self._source, self._kernel, self._keeps = checkpoint.source, kernel, keeps
        self._names, self._unused = set(checkpoint.tensors), dict(checkpoint.tensors)
        self._made: dict[str, Any] = {}
        self.nbytes = self.weights = 0
        self.kernels: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def vector(self, name: str, length: int) -> Floats:
        if name in self._made:
            return self._made[name]  # type: ignore[no-any-return]
        with self._blaming(name):
            floats = checks.finite_float32(name, _as_floats(self._take(name)))
            checks.require_shape(name, floats, (length,), "by the model's settings")
        return self._keep(name, floats)

    def matrix(self, name: str, outputs: int | None, inputs: int, *, is_table: bool = False) -> Packed:
        """With its bias, if it has one. A table's rows can be looked up."""
        if name in self._made:
            return self._made[name]  # type: ignore[no-any-return]
        with self._blaming(name):
            weights = arrays.weights(name, self._take(name))
            if weights.shape != (outputs or weights.shape[0], inputs) or not weights.shape[0]:
                raise ValueError(
                    f"it has shape {list(weights.shape)}, where the settings need [{outputs or 'N'}, {inputs}]."
                )
            if is_table and weights.order is not None:
                raise ValueError("an embedding cannot have a g_idx.")
            bias = arrays.bias(f"{name}_bias", self._bias(name), weights.shape[:1])
        packed = pack(
            weights, bias, nearest_kernel(weights, "dot" if is_table and self._kernel != "float" else self._kernel)
        )
        self._count([packed])
        return self._keep(name, packed)

    def mixture(self, prefix: str, activation: Activation) -> Mixture:
        if prefix in self._made:
            return self._made[prefix]  # type: ignore[no-any-return]
        with self._blaming(prefix):
            gate, up, down = (
                (self._take(f"{prefix}.{p}"), self._bias(f"{prefix}.{p}")) for p in ("gate", "up", "down")
            )
            mixture = make_mixture(gate, up, down, activation, self._kernel, nearest_kernel)
        self._count(mixture.stacks)
        return self._keep(prefix, mixture)

    def _keep(self, name: str, part: Part) -> Part:
        if self._keeps:
            self._made[name] = part
        return part

    def refuse(self, problem: str) -> FormatError:
        return FormatError(f"{self._source}: {problem}")

    def require_all_used(self) -> None:
        if self._unused:
            raise self.refuse(
                f"this architecture has no place for the tensor {min(self._unused)}, so it would run wrongly."
            )

    def _take(self, name: str) -> Any:
        if name not in self._unused:
            raise self.refuse(f"the tensor for {name} is missing.")
        return self._unused.pop(name)()

    def _bias(self, name: str) -> Any:
        return _as_floats(self._take(f"{name}_bias")) if f"{name}_bias" in self else None

    def _count(self, stacks: list[Packed]) -> None:
        self.kernels |= {stack.layout.kernel for stack in stacks}
        self.nbytes += sum(stack.nbytes for stack in stacks)
        self.weights += sum(math.prod((len(stack), stack.outputs, stack.inputs)) for stack in stacks)

    @contextmanager
    def _blaming(self, name: str) -> Iterator[None]:
        try:
            yield
        except FormatError:
            raise
        except (ValueError, TypeError) as error:
            raise self.refuse(f"the tensor for {name} does not fit: {error}") from None


def _as_floats(tensor: Any) -> Any:
    return tensor.dequantize() if isinstance(tensor, Quantized) else tensor
