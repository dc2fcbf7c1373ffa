"""What an `nn.Linear` or a `Conv1D` becomes."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from bitmill.kernels.matmul.packed import Packed
from bitmill.torch.matrix import Matrix
from bitmill.torch.state import HoldsPacked


class QuantizedLinear(HoldsPacked, nn.Linear):  # type: ignore[misc]
    """It is still an `nn.Linear`, so that libraries of adapters find it. Its bias is still a parameter."""

    def become(self, packed: Packed, dtype: torch.dtype) -> None:
        self.in_features = packed.inputs
        self.out_features = packed.outputs
        self.register_buffer("_kind", torch.empty(0, dtype=dtype), persistent=False)  # It follows `to`.
        self.take({"weight": packed})

    def packed(self) -> dict[str, Packed]:
        return {"weight": self._matrix.packed}

    def take(self, packed: dict[str, Packed]) -> None:
        self._matrix = Matrix(packed["weight"])

    @property
    def weight(self) -> Tensor:
        return _Weight(self._matrix, self._kind.dtype)

    def forward(self, input: Tensor) -> Tensor:
        y = self._matrix(input)
        bias = self._parameters["bias"]
        return y if bias is None else y + bias.to(y.dtype)

    def extra_repr(self) -> str:
        layout = self._matrix.packed.layout
        return f"{super().extra_repr()}, bits={layout.coding.name!r}, kernel={layout.kernel!r}"


class _Weight(Tensor):  # type: ignore[misc]
    """Models ask a weight for its type and shape all the time. Only arithmetic on it makes its floats."""

    def __new__(cls, matrix: Matrix, dtype: torch.dtype) -> Any:
        weight = Tensor._make_wrapper_subclass(cls, (matrix.outputs, matrix.inputs), dtype=dtype, device="cpu")
        weight.matrix = matrix
        return weight

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function is torch.ops.aten.detach.default:
            return cls(arguments[0].matrix, arguments[0].dtype)
        if function._schema.is_mutable and isinstance(arguments[0], cls):
            raise RuntimeError("A quantized weight cannot be changed. Change the float model, and quantize it again.")
        floats = tree_map_only(cls, lambda each: each.matrix.dequantized().to(each.dtype), (arguments, keywords or {}))
        return function(*floats[0], **floats[1])
