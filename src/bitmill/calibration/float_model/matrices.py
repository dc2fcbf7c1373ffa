"""A model's matrices in floats, so that each one's inputs can be seen."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bitmill.quant.floats import Floats
from bitmill.runtime.places import Argument
from bitmill.runtime.plan import Plan
from bitmill.runtime.step import Step

Tensors = dict[str, NDArray[Any]]


class Key(NamedTuple):
    """One matrix of a model."""

    name: str
    expert: int | None = None

    @property
    def kind(self) -> str:
        return self.name.partition(".")[2]


@dataclass(frozen=True)
class FloatMatrix:
    key: Key
    weights: Floats
    bias: Floats | None = None

    @staticmethod
    def of(tensors: Tensors, name: str, expert: int | None = None) -> "FloatMatrix":
        bias = tensors.get(f"{name}_bias")
        index = ... if expert is None else expert
        return FloatMatrix(Key(name, expert), tensors[name][index], None if bias is None else bias[index])

    def __call__(self, x: Floats, out: Floats | None = None) -> Floats:
        y: Floats = np.matmul(x, self.weights.T, out=out)
        if self.bias is not None:
            y += self.bias
        return y

    def changed(self, weights: Mapping[Key, Floats]) -> "FloatMatrix":
        return FloatMatrix(self.key, weights.get(self.key, self.weights), self.bias)


def importance(hidden: Floats) -> Floats:
    """Returns how much a squared error matters in each row. Norms divide it by the row's size."""
    inverse_squares: Floats = 1 / (np.einsum("th,th->t", hidden, hidden) + 1e-12)
    return inverse_squares


def by_activity(inner: Floats, emphasis: Floats) -> NDArray[np.intp]:
    """The most active neurons are rounded first, while many others can still make up for them."""
    return np.argsort(-emphasis @ np.square(inner), kind="stable")


def apply_step(step: Callable[[Argument, Argument], Step], x: Floats, outputs: int) -> Floats:
    y = np.empty((len(x), outputs), np.float32)
    arguments = Argument(x.shape[1]), Argument(outputs)
    Plan([step(*arguments)], *arguments)(len(x), np.ascontiguousarray(x), y)
    return y
