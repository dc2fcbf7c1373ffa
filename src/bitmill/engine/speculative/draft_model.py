"""Draft tokens from a smaller model, from a multi-token prediction (MTP) head, or from a drafter such as Gemma 4's."""

import abc
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bitmill.engine.batch import ScheduledTokens
from bitmill.engine.decoder import Decoder
from bitmill.engine.kv_cache.prefix_cache import PrefixCache
from bitmill.engine.kv_cache.sequence import Sequence
from bitmill.engine.limits import MAX_LOGIT_ROWS, MAX_PREFILL_CHUNK
from bitmill.engine.request import Request
from bitmill.engine.sampling import token_and_confidence
from bitmill.engine.speculative.proposer import MAX_DRAFT_TOKENS, Proposer
from bitmill.engine.speculative.shortlist import Shortlist, head_plan
from bitmill.engine.speculative.step_cost import StepCost
from bitmill.engine.speculative.track_record import FIRST_RATE, Rate, TrackRecord
from bitmill.quant.floats import Floats

_FEW_TOKENS = 3  # So many take about as long as one.
_MIN_HORIZON = 64  # Steps over which catching up must repay itself. An answer that is long already may go on as long.


class DraftModel:
    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        self.head = head_plan(decoder)

    def __reduce__(self) -> tuple[Any, ...]:
        return DraftModel, (self.decoder,)


@dataclass(eq=False)
class Drafting:
    """A draft model at work for its target in one engine."""

    draft: DraftModel
    target: Decoder
    cost: StepCost
    prefix_cache: PrefixCache

    def __post_init__(self) -> None:
        self.record = TrackRecord(min(StepCost(self.draft.decoder).one_row_bytes / self.cost.one_row_bytes, 0.2))

    def proposer(self, request: Request) -> Proposer:
        lowering = self.draft.decoder.cache.lowering
        if lowering.borrows_pages:
            return _Assistant(self, request)
        return (_MtpHead if lowering.takes_hidden_states else _SmallerModel)(self, request)


class _ModelProposer(Proposer):
    """It draws with the request's own settings and random numbers, and so draws alike where the two models agree."""

    def __init__(self, drafting: Drafting, request: Request) -> None:
        self._drafting = drafting
        self._decoder = drafting.draft.decoder
        self._record = drafting.record
        self._request = request
        self._tokens = request.tokens
        self._vocabulary = min(self._decoder.graph.vocabulary, drafting.target.graph.vocabulary)
        self._shortlist = Shortlist(self._decoder.graph.vocabulary)
        self._listed = 0  # So many of the request's tokens are on it.
        self._rate = Rate(self._record.rate.value, weight=4, memory=24)
        self._unverified: deque[tuple[int, Rate]] = deque()

    @property
    def token_cost(self) -> float:
        return self._record.token_cost.value

    @property
    def catch_up_cost(self) -> float:
        answered = self._request.answer_length
        return self._behind_cost / min(max(answered // 2, _MIN_HORIZON), self._request.max_tokens - answered)

    def observe(self, token: int, hidden: Floats) -> None:
        if self._unverified:
            drafted, by_confidence = self._unverified.popleft()
            for rate in (by_confidence, self._rate, self._record.rate):
                rate.add(drafted == token)
            if drafted != token:
                self._unverified.clear()

    def acceptance_rates(self) -> list[float]:
        return [self._rate.value] * min(MAX_DRAFT_TOKENS, self._decoder.graph.context - len(self._tokens))

    def propose(self, sequence: Sequence) -> Iterator[tuple[int, float]]:
        self._unverified.clear()
        self._shortlist.add(self._tokens[self._listed :])
        self._listed = len(self._tokens)
        sampler = self._request.sampler
        drafted: list[int] = []
        chunk = self._first_chunk(sequence)
        while True:
            started = time.perf_counter()
            if len(chunk.ids) <= MAX_LOGIT_ROWS:
                hidden = self._decoder.last_hidden_state(chunk)
            else:
                hidden = self._decoder.hidden_states([chunk])
            if not chunk.outputs:
                self._time(len(chunk.ids), started)
                return
            draws = sampler.draws(self._tokens, drafted, self._vocabulary, wants_confidence=True)[-1:]
            logits = np.empty((1, self._decoder.graph.vocabulary), np.float32)
            self._drafting.draft.head(1, hidden, logits, self._shortlist.tiles, draws)
            token, confidence = token_and_confidence(draws)
            self._time(len(chunk.ids), started)
            if token < 0:
                return
            drafted.append(token)
            self._unverified.append((token, rate := self._record.rate_at(confidence, sampler.is_greedy)))
            yield token, rate.value
            chunk = self._next_chunk(chunk.sequence, token, hidden)

    def stand_by(self, sequence: Sequence, allowance: float) -> None:
        """The token that is sampled shows whether a draft was right, even one that no step verified."""
        if self._rate.value < FIRST_RATE and self.acceptance_rates():
            self._record.saved_up += allowance
            if self._record.saved_up >= (cost := self._behind_cost + self.token_cost):
                self._record.saved_up -= cost
                next(self.propose(sequence), None)

    @property
    def _behind_cost(self) -> float:
        return max(self._behind - _FEW_TOKENS, 0) * self._record.prefill_cost.value

    def _time(self, tokens: int, started: float) -> None:
        if unit := self._drafting.cost.unit_seconds:
            cost = (time.perf_counter() - started) / unit
            if tokens <= _FEW_TOKENS:
                self._record.token_cost.add(cost)
            elif tokens > 4 * _FEW_TOKENS:
                self._record.prefill_cost.add(max(cost - self.token_cost, 0) / (tokens - _FEW_TOKENS))

    @property
    @abc.abstractmethod
    def _behind(self) -> int:
        """The number of the request's tokens that it has yet to compute."""

    @abc.abstractmethod
    def _first_chunk(self, sequence: Sequence) -> ScheduledTokens:
        """Returns those tokens, or a first part of them with no output. `sequence` is the request's."""

    @abc.abstractmethod
    def _next_chunk(self, sequence: Sequence, token: int, hidden: Floats) -> ScheduledTokens:
        """Takes the last chunk's sequence and hidden state, and the token that was drawn from it."""


class _SmallerModel(_ModelProposer):
    """It keeps the draft tokens that prove right. Its sequence goes to the prefix cache, for a chat's next turn."""

    def __init__(self, drafting: Drafting, request: Request) -> None:
        super().__init__(drafting, request)
        self._keys = replace(request.extra_keys, adapter=f"{request.extra_keys.adapter} draft")
        found, _ = drafting.prefix_cache.resume(self._keys, self._own(self._tokens))
        self._sequence = found or self._decoder.sequence()
        self._settled = len(self._sequence.ids)  # Up to here, it holds the request's own tokens.

    def retire(self) -> None:
        self._drafting.prefix_cache.keep(self._keys, self._sequence)

    @property
    def _behind(self) -> int:
        return len(self._tokens) - len(self._sequence.ids)

    def _first_chunk(self, sequence: Sequence) -> ScheduledTokens:
        ids = self._sequence.ids
        limit = min(len(ids), len(self._tokens) - 1)
        length = next((at for at in range(self._settled, limit) if ids[at] != self._tokens[at]), limit)
        self._sequence.rewind(length if self._sequence.can_rewind(length) else 0)
        uncomputed = self._own(self._tokens[len(ids) : len(ids) + MAX_PREFILL_CHUNK])
        self._settled = len(ids) + len(uncomputed)
        return ScheduledTokens(self._sequence, uncomputed, outputs=int(self._settled == len(self._tokens)))

    def _next_chunk(self, sequence: Sequence, token: int, hidden: Floats) -> ScheduledTokens:
        must_fork = sequence is self._sequence and sequence.is_recurrent  # A state cannot be rewound.
        return ScheduledTokens(sequence.fork() if must_fork else sequence, [token])

    def _own(self, tokens: list[int]) -> list[int]:
        return [id % self._vocabulary for id in tokens]


class _MtpHead(_ModelProposer):
    """A multi-token prediction head takes each sampled token with its hidden state, and never sees the prompt."""

    def __init__(self, drafting: Drafting, request: Request) -> None:
        super().__init__(drafting, request)
        self._observed: deque[tuple[int, Floats]] = deque(maxlen=MAX_PREFILL_CHUNK)
        self._sequence = self._decoder.sequence()
        self._settled = 0

    def observe(self, token: int, hidden: Floats) -> None:
        super().observe(token, hidden)
        self._observed.append((token, hidden.copy()))

    def acceptance_rates(self) -> list[float]:
        return super().acceptance_rates() if self._observed else []

    @property
    def _behind(self) -> int:
        return len(self._observed)

    def _first_chunk(self, sequence: Sequence) -> ScheduledTokens:
        ids, states = zip(*self._observed, strict=True)
        self._observed.clear()
        self._sequence.rewind(self._settled)
        self._settled += len(ids)
        normalized = _normalized(np.array(states), self._drafting.target, "norm")
        return ScheduledTokens(self._sequence, list(ids), input_hidden_states=normalized)

    def _next_chunk(self, sequence: Sequence, token: int, hidden: Floats) -> ScheduledTokens:
        return ScheduledTokens(sequence, [token], input_hidden_states=_normalized(hidden, self._decoder, "head_norm"))


class _Assistant(_ModelProposer):
    """It attends to the target's own keys and values, and keeps none. Of its two hidden inputs, one is zero."""

    _hidden: Floats | None = None

    def observe(self, token: int, hidden: Floats) -> None:
        super().observe(token, hidden)
        self._hidden = hidden[: self._drafting.target.graph.hidden_size]  # The inputs of each layer may follow.

    def acceptance_rates(self) -> list[float]:
        return [] if self._hidden is None else super().acceptance_rates()

    @property
    def _behind(self) -> int:
        return 1

    def _first_chunk(self, sequence: Sequence) -> ScheduledTokens:
        assert self._hidden is not None
        states = np.pad(self._hidden[None], [(0, 0), (0, self._decoder.cache.lowering.hidden.width)])
        return ScheduledTokens(sequence, self._tokens[-1:], input_hidden_states=states)

    def _next_chunk(self, sequence: Sequence, token: int, hidden: Floats) -> ScheduledTokens:
        states = np.pad(hidden, [(0, 0), (self._drafting.target.graph.hidden_size, 0)])
        return ScheduledTokens(sequence, [token], input_hidden_states=states)


def _normalized(states: Floats, decoder: Decoder, norm: str) -> Floats:
    """Returns the states as the last norm leaves them, but for a factor that the head's own first norm takes out."""
    weighed: Floats = states * decoder.weights.vectors[norm]
    return weighed
