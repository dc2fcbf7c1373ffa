"""The time of a step by its number of rows, as measured on this machine while it answers.

The unit is about the time of a step of one row. It follows a growing context and a machine that drifts, so that
measurements of different moments can be compared.
"""

from collections import defaultdict, deque

from bitmill.base.medians import median
from bitmill.engine.decoder import Decoder
from bitmill.graph.operations import Experts

_SAMPLES = 7
_MIN_SAMPLES = 3  # A first step of any size may meet cold memory.
_PERIOD = 500  # Steps. A size that was too slow to use in all of them is forgotten, and so tried again.
_DRIFT_RATE = 0.1
_FIRST_ROW_COST = 0.08  # A further row, until it is measured. It is low, so that each size gets its trial.


class StepCost:
    def __init__(self, decoder: Decoder) -> None:
        weights = decoder.weights
        mixtures = [(weights.mixtures[each.stem], each.routing.k) for each in decoder.graph.all_of(Experts)]
        self._expert_bytes = weights.expert_bytes
        self._dense_bytes = weights.nbytes - self._expert_bytes
        self._idle_share = max((1 - k / mixture.experts for mixture, k in mixtures), default=0)  # For one row.
        self.one_row_bytes = self._bytes_read(1)
        self.unit_seconds = 0.0  # Until the first step.
        self._samples: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=_SAMPLES))
        self._recent: set[int] = set()
        self._measured: dict[int, float] = {}
        self._steps = 0

    def __call__(self, rows: int) -> float:
        """A size that was not measured follows from the nearest that was."""
        if rows in self._measured or not self._measured:
            return self._measured.get(rows) or self._guess(rows)
        nearest = min(self._measured, key=lambda each: abs(each - rows))
        return self._measured[nearest] * self._guess(rows) / self._guess(nearest)

    def record(self, rows: int, seconds: float) -> None:
        self.unit_seconds = self.unit_seconds or seconds / self(rows)
        if expected := self._measured.get(rows):
            self.unit_seconds *= min(max(seconds / (self.unit_seconds * expected), 0.5), 2) ** _DRIFT_RATE
        samples = self._samples[rows]
        samples.append(seconds / self.unit_seconds)
        if len(samples) >= _MIN_SAMPLES:
            self._measured[rows] = median(samples)
        self._recent.add(rows)
        self._steps += 1
        if self._steps % _PERIOD == 0:
            for old in self._samples.keys() - self._recent:
                del self._samples[old]
                self._measured.pop(old, None)
            self._recent.clear()

    def _guess(self, rows: int) -> float:
        """Decode waits for memory. In a mixture, more rows read more experts."""
        return self._bytes_read(rows) / self.one_row_bytes + _FIRST_ROW_COST * (rows - 1)

    def _bytes_read(self, rows: int) -> float:
        return self._dense_bytes + self._expert_bytes * (1 - self._idle_share**rows)
