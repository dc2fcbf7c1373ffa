"""What the engine has learnt of a draft model, over all its requests: its costs, and how often it is right."""

from collections import deque

from bitmill.base.medians import median

FIRST_RATE = 0.7
_BINS = 10
_SAMPLES = 9


class Rate:
    """A share of hits. It is the plain mean at first, and later forgets."""

    def __init__(self, first: float, weight: int, memory: int) -> None:
        """The `first` estimate counts as `weight` outcomes."""
        self.value = first
        self._count = weight
        self._memory = memory

    def add(self, is_hit: bool) -> None:
        self._count = min(self._count + 1, self._memory)
        self.value += (is_hit - self.value) / self._count


class Cost:
    """The median of the latest measurements."""

    def __init__(self, guess: float) -> None:
        self.value = guess
        self._samples = deque([guess, guess], maxlen=_SAMPLES)  # They outvote a first call, which may compile.

    def add(self, cost: float) -> None:
        self._samples.append(cost)
        self.value = median(self._samples)


class TrackRecord:
    def __init__(self, guessed_cost: float) -> None:
        self.token_cost = Cost(guessed_cost)
        self.prefill_cost = Cost(guessed_cost / 8)  # Of one token among many.
        self.rate = Rate(FIRST_RATE, weight=4, memory=100)
        self.saved_up = 0.0  # Time for trials.
        self._by_confidence = {
            is_greedy: [Rate(0.25 + 0.75 * (index + 0.5) / _BINS, weight=4, memory=50) for index in range(_BINS)]
            for is_greedy in (False, True)
        }

    def rate_at(self, confidence: float, is_greedy: bool) -> Rate:
        """Returns the rate of tokens with about this confidence. That of a sampled one is a half at least."""
        share = confidence if is_greedy else 2 * confidence - 1
        return self._by_confidence[is_greedy][min(max(int(share * _BINS), 0), _BINS - 1)]
