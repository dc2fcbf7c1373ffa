"""A mixture of experts in floats, with the tokens that each expert takes."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from bitmill.calibration.float_model.matrices import FloatMatrix, Key, Tensors, apply_step
from bitmill.graph.operations import Experts
from bitmill.graph.steps import router_of
from bitmill.kernels.rowwise.activation import Activation
from bitmill.kernels.rowwise.elementwise import activate_step, glu_step
from bitmill.quant.floats import Floats
from bitmill.runtime.places import Place, split
from bitmill.runtime.pool import get_num_threads
from bitmill.runtime.step import Step

Result = TypeVar("Result")

# Every expert also sees so many tokens that did not choose it, so that a rare one has something to go on.
_UNROUTED = 128


@dataclass(frozen=True)
class Expert:
    first: Sequence[FloatMatrix]  # Any gate, and up.
    activation: Activation
    last: FloatMatrix

    def inner(self, x: Floats) -> Floats:
        neurons = len(self.first[0].weights)
        projected = np.empty((len(x), len(self.first) * neurons), np.float32)
        for index, matrix in enumerate(self.first):
            matrix(x, projected[:, index * neurons : (index + 1) * neurons])
        return self.activated(projected)

    def activated(self, projected: Floats) -> Floats:
        """Applies the activation, starting from the first matrices' outputs, side by side."""
        return apply_step(self._activate, projected, projected.shape[1] // len(self.first))

    def __call__(self, x: Floats) -> Floats:
        return self.last(self.inner(x))

    def changed(self, weights: Mapping[Key, Floats]) -> "Expert":
        return Expert([matrix.changed(weights) for matrix in self.first], self.activation, self.last.changed(weights))

    def _activate(self, projected: Place, y: Place) -> Step:
        if len(self.first) == 1:
            return activate_step(self.activation.name, 1, 1, projected, y)
        gate, up = split(projected, [y.width] * 2)
        return glu_step(self.activation, gate, up, y)


@dataclass(frozen=True)
class Share:
    """The tokens that an expert sees, in order."""

    rows: NDArray[np.intp]
    gains: Floats  # In the mixture's output. That of a token not routed here is 0.
    emphasis: Floats  # In the expert's Hessians.

    def before(self, stop: int) -> "Share":
        count = int(np.searchsorted(self.rows, stop))
        return Share(self.rows[:count], self.gains[:count], self.emphasis[:count])


class FloatMixture:
    """A mixture of experts in floats, which keeps the routing of these logits whatever it is then run with."""

    def __init__(self, operation: Experts, tensors: Tensors, logits: Floats) -> None:
        *first, last = operation.projections
        self.experts = [
            Expert(
                [FloatMatrix.of(tensors, name, e) for name in first],
                operation.activation,
                FloatMatrix.of(tensors, last, e),
            )
            for e in range(len(tensors[last]))
        ]
        self.shares = _shares(operation, tensors, logits)

    def map(self, work: Callable[..., Result], *arguments: Iterable[object]) -> Iterator[Result]:
        """`work(expert, share, ...)` for each in order, on a thread each."""
        pool = ThreadPoolExecutor(get_num_threads())
        try:
            with threadpool_limits(1):
                yield from pool.map(work, self.experts, self.shares, *arguments)
        finally:
            pool.shutdown(cancel_futures=True)

    def __call__(self, x: Floats, weights: Mapping[Key, Floats], inners: list[Floats] | None = None) -> Floats:
        """x may be only the first rows. `inners` gains the inputs of each expert's last matrix."""

        def run(expert: Expert, share: Share) -> tuple[Share, Floats, Floats]:
            share = share.before(len(x))
            expert = expert.changed(weights)
            inner = expert.inner(x[share.rows])
            return share, inner, expert.last(inner) * share.gains[:, None]

        y = np.zeros_like(x)
        for share, inner, change in self.map(run):
            y[share.rows] += change
            if inners is not None:
                inners.append(inner)
        return y


def _shares(operation: Experts, tensors: Tensors, logits: Floats) -> list[Share]:
    tokens, experts = logits.shape
    chosen, weights = router_of(operation, experts, tensors)(logits)
    gains = np.zeros((experts, tokens), np.float32)
    gains[chosen, np.arange(tokens)[:, None]] = weights
    emphasis = gains**2
    unrouted = np.linspace(0, tokens - 1, min(_UNROUTED, tokens // 32), dtype=np.intp)
    emphasis[:, unrouted] = emphasis[:, unrouted].clip(np.median(weights) ** 2)
    return [Share(rows := np.flatnonzero(e), g[rows], e[rows]) for g, e in zip(gains, emphasis, strict=True)]
