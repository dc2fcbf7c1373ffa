"""Half a layer, as float matrices, so that each matrix's inputs can be seen.

Attention, a dense feed-forward block and a mixture of experts all have one form:

    hidden += sum over branches of  gain * last(mix(first matrices(norm(hidden))))

Only a mixture has several branches, and each of them takes only some of the tokens.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from bitmill.calibration.structure import Residual
from bitmill.graph.operations import Experts, RmsNorm
from bitmill.kernels.rowwise import norm as norm_kernel
from bitmill.ops.route import route
from bitmill.quant.floats import Floats
from bitmill.runtime.places import Argument
from bitmill.runtime.plan import Plan, Step
from bitmill.runtime.pool import get_num_threads

Result = TypeVar("Result")

# Every expert also sees so many tokens that did not choose it, so that a rare one has something to go on.
_UNROUTED = 256


class Key(NamedTuple):
    """One matrix of a model."""

    name: str
    expert: int | None = None

    @property
    def kind(self) -> str:
        return self.name.rpartition(".")[2]


@dataclass(frozen=True)
class Matrix:
    key: Key
    weights: Floats
    bias: Floats | None = None

    def __call__(self, x: Floats, out: Floats | None = None) -> Floats:
        y: Floats = np.matmul(x, self.weights.T, out=out)
        if self.bias is not None:
            y += self.bias
        return y


@dataclass(frozen=True)
class Branch:
    first: Sequence[Matrix]
    mix: Callable[[Floats], Floats]
    last: Matrix

    def inner(self, x: Floats) -> Floats:
        projected = np.empty((len(x), sum(len(matrix.weights) for matrix in self.first)), np.float32)
        start = 0
        for matrix in self.first:
            matrix(x, projected[:, start : start + len(matrix.weights)])
            start += len(matrix.weights)
        return self.mix(projected)

    def __call__(self, x: Floats) -> Floats:
        return self.last(self.inner(x))

    def with_weights(self, weights: dict[Key, Floats]) -> "Branch":
        *first, last = (replace(m, weights=weights.get(m.key, m.weights)) for m in (*self.first, self.last))
        return Branch(first, self.mix, last)

    def in_order(self, neurons: NDArray[np.intp]) -> "Branch":
        """The same function, if `mix` treats each neuron alone."""
        first = [Matrix(m.key, m.weights[neurons], None if m.bias is None else m.bias[neurons]) for m in self.first]
        return Branch(first, self.mix, replace(self.last, weights=self.last.weights.take(neurons, axis=1)))


@dataclass(frozen=True)
class Share:
    """The tokens that a branch sees, in order."""

    rows: NDArray[np.intp]
    gains: Floats  # In the block's output. That of a token not routed here is 0.
    emphasis: Floats  # In the branch's Hessians.


@dataclass(frozen=True)
class Block:
    residual: Residual
    branches: Sequence[Branch]
    router: Matrix | None = None

    @property
    def is_attention(self) -> bool:
        return self.residual.attention is not None

    def shares(self, x: Floats) -> list[Share]:
        scale = np.float32(self.residual.scale)
        mixture = self.residual.writer
        if self.router is None or not isinstance(mixture, Experts):
            return [Share(np.arange(len(x)), np.full(len(x), scale), np.full(len(x), scale**2))]
        experts, weights = route(self.router(x), k=mixture.k, normalize=mixture.normalize)
        gains = np.zeros((len(self.branches), len(x)), np.float32)
        gains[experts, np.arange(len(x))[:, None]] = weights * scale
        emphasis = gains**2
        unrouted = np.linspace(0, len(x) - 1, min(_UNROUTED, len(x) // 32), dtype=np.intp)
        emphasis[:, unrouted] = emphasis[:, unrouted].clip(np.median(weights * scale) ** 2)
        return [Share(rows := np.flatnonzero(e), g[rows], e[rows]) for g, e in zip(gains, emphasis, strict=True)]

    def map(self, work: Callable[..., Result], *arguments: Iterable[object]) -> Iterator[Result]:
        """`work` for each branch, in order. Experts take a thread each; a lone branch takes them all."""
        if len(self.branches) == 1:
            yield from map(work, self.branches, *arguments)
            return
        pool = ThreadPoolExecutor(get_num_threads())
        try:
            with threadpool_limits(1):
                yield from pool.map(work, self.branches, *arguments)
        finally:
            pool.shutdown(cancel_futures=True)

    def forward(self, hidden: Floats, x: Floats, shares: list[Share]) -> list[Floats]:
        """Adds the block's output to `hidden`, and returns the inputs of each branch's last matrix."""

        def run(branch: Branch, share: Share) -> tuple[Floats, Floats]:
            inner = branch.inner(x[share.rows])
            return inner, branch.last(inner) * share.gains[:, None]

        inners = []
        for share, (inner, change) in zip(shares, self.map(run, shares), strict=True):
            hidden[share.rows] += change
            inners.append(inner)
        return inners


def importance(hidden: Floats) -> Floats:
    """How much a squared error matters in each row. Norms divide it by the row's size."""
    inverse_squares: Floats = 1 / (np.einsum("th,th->t", hidden, hidden) + 1e-12)
    return inverse_squares


def first_emphasis(emphasis: Floats, is_attention: bool) -> Floats:
    """For a branch's first matrices. A token's keys and values serve other tokens, whatever its own size."""
    return np.ones_like(emphasis) if is_attention else emphasis


def normed(x: Floats, norm: RmsNorm) -> Floats:
    """A rotated model's norms have no weights left."""
    return apply_step(partial(norm_kernel.step, np.ones(x.shape[1], np.float32), norm.epsilon), x, x.shape[1])


def apply_step(step: Callable[[Argument, Argument], Step], x: Floats, outputs: int) -> Floats:
    y = np.empty((len(x), outputs), np.float32)
    arguments = Argument(x.shape[1]), Argument(outputs)
    Plan([step(*arguments)], *arguments)(len(x), np.ascontiguousarray(x), y)
    return y
