"""Finds the fastest number of threads for decode, by trying each on real steps. No bit depends on it."""

from collections import Counter, defaultdict, deque

from bitmill.base.medians import median
from bitmill.runtime import pool

_TRIALS = 5  # Steps for each number of threads,
_PERIOD = 1024  # once in so many, since other programs come and go.
_MIN_GAIN = 1.03  # Over the likeliest number. Less may be noise.


class ThreadTuner:
    """Only steps with as many rows are compared."""

    def __init__(self) -> None:
        self._steps: Counter[int] = Counter()
        self._seconds: dict[tuple[int, int], deque[float]] = defaultdict(lambda: deque(maxlen=_TRIALS))

    def threads(self, rows: int) -> int | None:
        """Returns None where there is no choice."""
        choices = pool.decode_threads()
        if len(choices) == 1 or rows > pool.MAX_DECODE_ROWS:
            return None
        if self._is_trying(rows, choices):
            return choices[self._steps[rows] % _PERIOD % len(choices)]
        times = [median(self._seconds[rows, count] or [0]) for count in choices]
        times[0] /= _MIN_GAIN
        return choices[times.index(min(times))]

    def record(self, rows: int, threads: int, seconds: float) -> None:
        """Trials take turns, so that a growing context and a drifting machine treat them alike."""
        if self._is_trying(rows, pool.decode_threads()):
            self._seconds[rows, threads].append(seconds)
        self._steps[rows] += 1

    def _is_trying(self, rows: int, choices: list[int]) -> bool:
        return self._steps[rows] % _PERIOD < _TRIALS * len(choices)
