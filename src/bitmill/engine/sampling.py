"""Choosing the next token, and knowing when to stop."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np

from bitmill import checks
from bitmill.quant.floats import Floats
from bitmill.text.generation import Generation


class Sampler:
    """Draws the tokens that follow one prompt, with the steps in transformers' order."""

    def __init__(self, settings: Generation, seed: int | None, prompt: Sequence[int] = ()) -> None:
        self._settings = settings
        self._prompt_length = len(prompt)
        self._seen = list(prompt)
        self._seed = None if seed is None else checks.integer("seed", seed, 0, 2**64)

    @cached_property
    def _random(self) -> "np.random.Generator":
        """Only when it is needed, since NumPy takes a while to import it."""
        return np.random.default_rng(self._seed)

    def __call__(self, logits: Floats) -> int:
        """It may change the logits."""
        self._penalize(logits)
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            raise ValueError("The model's output is not finite, so its weights are damaged or overflow float32.")
        self._seen.append(self._draw(logits, best) if self._settings.temperature else best)
        return self._seen[-1]

    def _penalize(self, logits: Floats) -> None:
        settings = self._settings
        if (penalty := settings.repetition_penalty) != 1 and settings.penalty_window != 0:
            seen = self._seen[-(settings.penalty_window or 0) :]
            logits[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
        if settings.presence_penalty or settings.frequency_penalty:  # These count only the answer.
            said, counts = np.unique(np.array(self._seen[self._prompt_length :], int), return_counts=True)
            logits[said] -= settings.presence_penalty + settings.frequency_penalty * counts
        if settings.suppressed:
            logits[[id for id in settings.suppressed if 0 <= id < len(logits)]] = -np.inf

    def _draw(self, logits: Floats, best: int) -> int:
        top_k = self._settings.top_k
        top_p = self._settings.top_p
        cutoff = np.partition(logits, -top_k)[-top_k] if 0 < top_k < len(logits) else -np.inf
        candidates = np.flatnonzero(logits >= cutoff)
        if top_p < 1 or self._settings.min_p:
            candidates = candidates[np.argsort(-logits[candidates], kind="stable")]
        with np.errstate(over="ignore"):
            odds = np.exp((logits[candidates].astype(np.float64) - logits[best]) / self._settings.temperature)
        mass = odds.cumsum()
        last = min(
            int(np.searchsorted(mass, top_p * mass[-1])), int(np.count_nonzero(odds >= self._settings.min_p)) - 1
        )
        return int(candidates[np.searchsorted(mass, self._random.random() * mass[last], side="right")])


def check_stops(stop: str | Sequence[str]) -> list[str]:
    stops = list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else [stop]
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
