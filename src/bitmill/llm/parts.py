"""Hands a checkpoint's tensors to the decoder: checked, packed, and each of them once."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from bitmill.formats.errors import FormatError
from bitmill.kernels.activation import Activation
from bitmill.kernels.mixture import Mixture
from bitmill.kernels.packed import Packed, pack
from bitmill.llm.checkpoint import Checkpoint
from bitmill.ops import arrays
from bitmill.ops.choice import choose_kernel
from bitmill.ops.moe import make_mixture
from bitmill.quant import checks
from bitmill.quant.floats import Floats
from bitmill.quant.quantized import Quantized


class Parts:
    def __init__(self, checkpoint: Checkpoint, kernel: str) -> None:
        self._source, self._unused, self._kernel = checkpoint.source, dict(checkpoint.tensors), kernel
        self.nbytes = self.weights = 0

    def __contains__(self, name: str) -> bool:
        return name in self._unused

    def vector(self, name: str, length: int) -> Floats:
        with self._blaming(name):
            floats = checks.finite_float32(name, _as_floats(self._take(name)))
            checks.require_shape(name, floats, (length,), "by the model's settings")
        return floats

    def matrix(self, name: str, outputs: int | None, inputs: int, *, is_table: bool = False) -> Packed:
        """With its bias, if it has one. A table's rows can be looked up."""
        with self._blaming(name):
            weights = arrays.weights(name, self._take(name))
            if weights.shape != (outputs or weights.shape[0], inputs) or not weights.shape[0]:
                raise ValueError(
                    f"it has shape {list(weights.shape)}, where the settings need [{outputs or 'N'}, {inputs}]."
                )
            if is_table and weights.order is not None:
                raise ValueError("an embedding cannot have a g_idx.")
            bias = arrays.bias(f"{name}_bias", self._bias(name), weights.shape[:1])
        exact = self._kernel == "float" or weights.coding.is_plain_float
        packed = pack(weights, bias, "float" if exact else "dot" if is_table else choose_kernel(weights, self._kernel))
        self._count([packed])
        return packed

    def mixture(self, prefix: str, activation: Activation) -> Mixture:
        with self._blaming(prefix):
            gate, up, down = (
                (self._take(f"{prefix}.{p}"), self._bias(f"{prefix}.{p}")) for p in ("gate", "up", "down")
            )
            mixture = make_mixture(
                gate, up, down, activation, "auto" if isinstance(up[0], np.ndarray) else self._kernel
            )
        self._count(mixture.stacks)
        return mixture

    def discard(self, name: str) -> None:
        self._unused.pop(name, None)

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
