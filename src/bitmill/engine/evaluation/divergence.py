"""How far one model's predictions are from a reference's, token by token."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bitmill.quant.floats import Floats


class Passage(NamedTuple):
    """Tokens that both models read. Their predictions of those from `first` on are compared."""

    kind: str
    ids: list[int]
    first: int

    @property
    def compared(self) -> int:
        return len(self.ids) - self.first


@dataclass(frozen=True)
class Divergence:
    """The KL divergence is in nats, from the reference to the model."""

    tokens: int
    mean: float
    median: float
    percentile_99: float
    same_top_token: float  # The share of tokens at which the two agree on the likeliest.
    by_kind: dict[str, "Divergence"] = field(default_factory=dict, hash=False)

    @staticmethod
    def of(passages: list[Passage], logits: Iterable[tuple[Floats, Floats]]) -> "Divergence":
        """`logits` has the reference's and the model's, for each compared token in turn, in parts of any size."""
        parts = [(kl_divergences(exact, other), exact.argmax(1) == other.argmax(1)) for exact, other in logits]
        divergences, agreements = map(np.concatenate, zip(*parts, strict=True))
        if not np.isfinite(divergences).all():
            raise ValueError("A model's logits are not finite, so its weights are damaged or overflow float32.")
        kinds = np.repeat([each.kind for each in passages], [each.compared for each in passages])
        by_kind = {
            kind: _summary(divergences[kinds == kind], agreements[kinds == kind])
            for kind in dict.fromkeys(kinds.tolist())
        }
        return replace(_summary(divergences, agreements), by_kind=by_kind)


def kl_divergences(exact: Floats, other: Floats) -> Floats:
    """KL(exact, other) for each row of logits."""
    expected = log_softmax(exact)
    found: Floats = (np.exp(expected) * (expected - log_softmax(other))).sum(axis=1).clip(0)
    return found


def log_softmax(logits: Floats) -> Floats:
    shifted: Floats = logits - logits.max(axis=1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return shifted


def _summary(divergences: Floats, agreements: NDArray[np.bool]) -> Divergence:
    median, highest = np.percentile(divergences, [50, 99]).tolist()
    return Divergence(len(divergences), float(divergences.mean(dtype=float)), median, highest, float(agreements.mean()))
