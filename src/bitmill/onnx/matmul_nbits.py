"""com.microsoft.MatMulNBits."""

from typing import Any

from numpy.typing import ArrayLike, NDArray

from bitmill.base import checks
from bitmill.kernels.matmul import linear
from bitmill.onnx.tensors.nbits import read_nbits
from bitmill.ops.linear import Linear
from bitmill.runtime.places import Place
from bitmill.runtime.step import Step

INT8_LEVEL = 4


def kernel_for(kernel: str | None, accuracy_level: int, *, lossy_anyway: bool = False) -> str:
    level = checks.integer("accuracy_level", accuracy_level, -(2**63), 2**63 - 1)
    if kernel is not None:
        return kernel
    return "auto" if level == INT8_LEVEL or lossy_anyway else "float"


class MatMulNBits:
    """`Y = A @ W.T + bias`, with ONNX Runtime's inputs and attributes as NumPy arrays and numbers.

    `kernel=None` follows `accuracy_level`: 4 means "auto", and any other "float".
    """

    def __init__(
        self,
        B: ArrayLike,
        scales: ArrayLike,
        zero_points: ArrayLike | None = None,
        g_idx: ArrayLike | None = None,
        bias: ArrayLike | None = None,
        *,
        K: int,
        N: int,
        block_size: int,
        bits: int | str = 4,
        accuracy_level: int = 0,
        kernel: str | None = None,
    ) -> None:
        weights = read_nbits(B, scales, zero_points, g_idx, K=K, N=N, block_size=block_size, bits=bits)
        self._layer = Linear(weights, bias, kernel=kernel_for(kernel, accuracy_level))

    @property
    def kernel(self) -> str:
        """The kernel really used."""
        return self._layer.kernel

    def __call__(self, A: ArrayLike) -> NDArray[Any]:
        return self._layer(A)

    def steps(self, y: Place, x: Place) -> list[Step]:
        return [linear.step([self._layer.packed], x, y)]
