"""Choosing the next token, and knowing when to stop."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from bitmill.llm.settings import Settings
from bitmill.quant import checks
from bitmill.quant.floats import Floats


class Sampler:
    """Each setting that is None is the model's own."""

    def __init__(
        self, own: Settings, temperature: float | None, top_k: int | None, top_p: float | None, seed: int | None
    ) -> None:
        if temperature is None:
            temperature = own.number("temperature", 1, least=0) if own.get("do_sample", bool) else 0
        self._temperature = checks.number("temperature", temperature)
        self._top_k = own.count("top_k", 50, least=-1) if top_k is None else checks.integer("top_k", top_k, 0, 2**31)
        self._top_p = own.number("top_p", 1) if top_p is None else checks.number("top_p", top_p)
        if self._temperature < 0:
            raise ValueError(f"temperature must be 0 or more, not {temperature}.")
        if not 0 < self._top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, not {self._top_p}.")
        self._random = np.random.default_rng(None if seed is None else checks.integer("seed", seed, 0, 2**64))

    def __call__(self, logits: Floats) -> int:
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            raise ValueError("The model's output is not finite, so its weights are damaged or overflow float32.")
        if self._temperature == 0:
            return best
        cutoff = np.partition(logits, -self._top_k)[-self._top_k] if 0 < self._top_k < len(logits) else -np.inf
        candidates = np.flatnonzero(logits >= cutoff)
        if self._top_p < 1:
            candidates = candidates[np.argsort(-logits[candidates], kind="stable")]
        with np.errstate(over="ignore"):
            mass = np.exp((logits[candidates].astype(np.float64) - logits[best]) / self._temperature).cumsum()
        kept = mass[np.searchsorted(mass, self._top_p * mass[-1])]
        return int(candidates[np.searchsorted(mass, self._random.random() * kept, side="right")])


def check_stops(stop: str | Sequence[str]) -> list[str]:
    stops = [stop] if isinstance(stop, str) else list(stop)
    if not all(isinstance(text, str) and text for text in stops):
        raise ValueError(f"stop must be one or more strings that are not empty, not {stop!r}.")
    return stops


def until(pieces: Iterable[str], stops: Sequence[str]) -> Iterator[str]:
    """The text before the first of `stops`. What might be the start of one is held back."""
    held = ""
    for piece in pieces:
        held += piece
        if found := [index for stop in stops if (index := held.find(stop)) >= 0]:
            held = held[: min(found)]
            break
        safe = next(i for i in range(len(held) + 1) if i == len(held) or any(s.startswith(held[i:]) for s in stops))
        if safe:
            yield held[:safe]
        held = held[safe:]
    if held:
        yield held
