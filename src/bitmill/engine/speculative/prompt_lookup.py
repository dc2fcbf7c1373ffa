"""Prompt lookup, or n-gram speculation, proposes what followed the last time that the latest tokens stood together.

It needs no model, and pays where an answer quotes or edits its prompt.

The method is that of apoorvumang/prompt-lookup-decoding.
"""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import cycle

from bitmill.engine.kv_cache.sequence import Sequence
from bitmill.engine.speculative.proposer import MAX_DRAFT_TOKENS, Proposer
from bitmill.quant.floats import Floats

# The lengths of n-gram that are looked up, and a first estimate of the acceptance rate after a match of each length.
_LENGTHS = (2, 3, 4, 6, 8, 12, 16, 32)
_FIRST_RATES = (0.2, 0.35, 0.45, 0.6, 0.7, 0.85, 0.92, 0.96)
_FIRST_RATE_AFTER_MISS = 0.6
_AFTER_MISS = -1  # That rate's place among the rates.
_WORTH_RESUMING = 6  # After so long a match, a miss is often one token that was edited.
_LEARNING_RATE = 0.1
_CHARACTERS = 0x110000


class PromptLookup(Proposer):
    """Each sampled token shows whether it would have been proposed, so the rates are learnt without verifying any."""

    def __init__(self, tokens: list[int]) -> None:
        """`tokens` is the request's own list, which grows."""
        self._tokens = tokens
        self._text = ""  # A character for each token, so that `str.rfind` can search them.
        self._next = 0  # The position, in an earlier passage, of the token to propose next.
        self._matched = 0  # How many tokens before that position match the latest ones.
        self._has_missed = False
        self._rates = [*_FIRST_RATES, _FIRST_RATE_AFTER_MISS]

    def observe(self, token: int, hidden: Floats) -> None:
        if self._matched:
            self._follow_match(token)
        self._text += "".join([chr(id % _CHARACTERS) for id in self._tokens[len(self._text) :]])
        self._find_longer_match()

    def acceptance_rates(self) -> list[float]:
        return [self._rates[self._rate_index(ahead)] for ahead in range(MAX_DRAFT_TOKENS)] if self._matched else []

    def propose(self, sequence: Sequence) -> Iterator[tuple[int, float]]:
        following = self._tokens[self._next : self._next + MAX_DRAFT_TOKENS]
        # A match that reaches the end of the text is a loop.
        return zip(cycle(following), self.acceptance_rates(), strict=False)

    def _follow_match(self, token: int) -> None:
        is_hit = self._tokens[self._next] == token
        index = self._rate_index(0)
        self._rates[index] += _LEARNING_RATE * (is_hit - self._rates[index])
        self._next += 1
        resumes = not is_hit and not self._has_missed and self._matched >= _WORTH_RESUMING
        self._has_missed = resumes
        if is_hit:
            self._matched += 1
        else:
            self._matched = self._matched * 2 // 3 if resumes else 0

    def _find_longer_match(self) -> None:
        for length in _LENGTHS[bisect_right(_LENGTHS, self._matched) :]:
            found = self._text.rfind(self._text[-length:], 0, -1)
            if found < 0:
                return
            self._next = found + length
            self._matched = length
            self._has_missed = False

    def _rate_index(self, ahead: int) -> int:
        """Returns which rate applies to the draft token that lies so many places ahead."""
        if self._has_missed and not ahead:
            return _AFTER_MISS
        return bisect_right(_LENGTHS, self._matched + ahead) - 1
