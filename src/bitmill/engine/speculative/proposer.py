"""Speculative decoding verifies several draft tokens in one step, for little more than the cost of one.

A draft token is accepted only if it is the very token that the sampler draws there. So unlike rejection sampling, which
keeps the distribution, this keeps every bit of the answer, and changes only the speed.
"""

import abc
from collections.abc import Iterator

from bitmill.engine.kv_cache.sequence import Sequence
from bitmill.quant.floats import Floats

MAX_DRAFT_TOKENS = 15  # A sliding layer can step back by a page, and this is well within one.


class Proposer(abc.ABC):
    """Proposes draft tokens for one request. Times are in the units of `StepCost`."""

    @property
    def token_cost(self) -> float:
        """The time to propose one token."""
        return 0

    @property
    def catch_up_cost(self) -> float:
        """This step's part of the time to compute the tokens that it has not seen yet."""
        return 0

    @abc.abstractmethod
    def observe(self, token: int, hidden: Floats) -> None:
        """Takes each token that is sampled, and the hidden state that it was sampled from."""

    @abc.abstractmethod
    def acceptance_rates(self) -> list[float]:
        """Returns, for each token that it could propose now, its chance of acceptance after those before it."""

    @abc.abstractmethod
    def propose(self, sequence: Sequence) -> Iterator[tuple[int, float]]:
        """Yields tokens as they are asked for, each with its own such chance. `sequence` is the request's."""

    def stand_by(self, sequence: Sequence, allowance: float) -> None:
        """Is told of a step with no draft tokens. It may spend so much, now or later, to learn if it is right."""
        return

    def retire(self) -> None:
        """Is told that its request has ended."""
        return
