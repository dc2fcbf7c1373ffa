"""The second moments of a matrix's inputs, as a diagonal and a few dominant directions.

BLAS's bits depend on the CPU, so products go through bitmill's own kernel.
"""

from typing import NamedTuple

import numpy as np

from bitmill.kernels.quantize.low_rank import RANK
from bitmill.ops.linear import Linear
from bitmill.quant.floats import Floats

_ITERATIONS = 2
_DAMPING = 0.3  # Of the typical input's square.
_MIN_REST = np.float32(0.003)  # Of an input's own square, however well the directions explain it.
_TINY = np.float32(1e-30)


class Moments(NamedTuple):
    """In units of `unit`, which keeps them within float32."""

    diagonal: Floats  # Of what the directions leave. For experts it is [expert][input].
    directions: Floats | None = None  # [input][RANK]
    unit: float = 1


def low_rank_moments(x: Floats, emphasis: Floats | None = None) -> Moments:
    """`emphasis` is how much each row's squared error matters. The directions come from subspace iteration."""
    factors = np.ones((len(x), 1), np.float32) if emphasis is None else np.sqrt(emphasis)[:, None]
    largest = max((np.maximum(x.max(axis=1), -x.min(axis=1))[:, None] * factors).max(), _TINY)
    x = x * (factors / largest)
    by_input = np.ascontiguousarray(x.T)
    squares = np.square(x).sum(axis=0)
    evening = 1 / (squares + np.median(squares) + _TINY)  # Large inputs are the diagonal's business.
    basis = (np.arange(len(x)) % RANK == np.arange(RANK)[:, None]).astype(np.float32)
    for _ in range(_ITERATIONS):
        basis = _orthonormal(Linear(Linear(basis)(by_input).T * evening)(x).T)
    directions = Linear(basis)(by_input)
    rest = (squares - np.square(directions).sum(axis=1)).clip(0)
    return Moments(damped(rest + _MIN_REST * squares, _DAMPING), directions, float(largest) ** 2)


def damped(squares: Floats, share: float) -> Floats:
    """Adds a share of the typical square, since an input that the sample left small may be large in another text."""
    typical = np.median(squares, axis=-1, keepdims=True) + np.float32(1e-6) * squares.max(axis=-1, keepdims=True)
    return (squares + np.float32(share) * np.where(typical > _TINY, typical, 1)).astype(np.float32)


def _orthonormal(vectors: Floats) -> Floats:
    """Gram-Schmidt. A vector that the earlier ones span becomes zero."""
    rows = np.array(vectors, np.float64, order="C")
    least = 1e-10 * np.square(rows).sum(axis=1).max()
    for index, row in enumerate(rows):
        square = np.square(row).sum()
        row *= 1 / np.sqrt(square) if square > least else 0
        later = rows[index + 1 :]
        later -= (later * row).sum(axis=1, keepdims=True) * row
    return rows.astype(np.float32)
