"""Chooses how many draft tokens a step verifies, for the most tokens expected in its time."""

import operator
from collections.abc import Iterable, Iterator
from itertools import accumulate

from bitmill.engine.kv_cache.sequence import Sequence
from bitmill.engine.speculative.proposer import Proposer
from bitmill.engine.speculative.step_cost import StepCost

_SAFETY_FACTOR = 1.05  # The expected hits are discounted by this, since they are estimates.
_MIN_ACCEPTANCE_RATE = 0.25
_TRIAL_SHARE = 0.015  # Of the time, that proposers which are not used may spend on trials.


class DraftPlanner:
    """Plans one step. It is asked for one request after another, and each sees what the earlier ones have added."""

    def __init__(self, cost: StepCost, rows: int) -> None:
        self._cost = cost
        self._rows = rows
        self._expected_tokens = float(rows)
        self._proposing_time = 0.0

    def draft_tokens(self, proposers: list[Proposer], sequence: Sequence, max_count: int) -> list[int]:
        """Returns the draft tokens that speed the step up most, which may be none."""
        rates = {proposer: proposer.acceptance_rates()[:max_count] for proposer in proposers}
        speeds = {proposer: self._best_speed(proposer, own) for proposer, own in rates.items()}
        best = max(speeds, key=speeds.__getitem__)
        if speeds[best] > self._expected_tokens / (self._cost(self._rows) + self._proposing_time):
            return self._draft(best, sequence, rates[best], speeds[best])
        for proposer in proposers:
            proposer.stand_by(sequence, _TRIAL_SHARE * self._cost(self._rows) / self._rows)
        return []

    def _best_speed(self, proposer: Proposer, rates: list[float]) -> float:
        """Returns the step's tokens for its time, with the best number of this proposer's."""
        if not rates or rates[0] < _MIN_ACCEPTANCE_RATE:
            return 0
        fixed = self._proposing_time + proposer.catch_up_cost
        each = proposer.token_cost
        return max(
            (self._expected_tokens + hits / _SAFETY_FACTOR) / (self._cost(self._rows + count) + fixed + count * each)
            for count, hits in enumerate(_expected_hits(rates), 1)
        )

    def _draft(self, proposer: Proposer, sequence: Sequence, rates: list[float], speed: float) -> list[int]:
        """A proposer knows more of a token's chance once it has made it. So it goes on only while that pays.

        Time is priced at `speed`: what it would yield in the steps that follow.
        """
        each = proposer.token_cost
        prices = [speed * self._cost(self._rows + count) for count in range(len(rates) + 1)]
        tokens: list[int] = []
        hits = [0.0]
        all_accepted = 1.0
        for token, chance in proposer.propose(sequence):
            tokens.append(token)
            all_accepted *= chance
            hits.append(hits[-1] + all_accepted)
            made = len(tokens)
            further = enumerate(_expected_hits(rates[made:]), 1)
            gains = (hits[-1] + all_accepted * more - prices[made + n] - speed * n * each for n, more in further)
            if not any(gain > max(map(operator.sub, hits, prices)) for gain in gains):
                break
        count = max(range(len(hits)), key=lambda count: hits[count] - prices[count])
        self._rows += count
        self._expected_tokens += hits[count]
        self._proposing_time += len(tokens) * each
        return tokens[:count]


def _expected_hits(rates: Iterable[float]) -> Iterator[float]:
    """Yields them for one draft token, for two, and so on."""
    return accumulate(accumulate(rates, operator.mul))
