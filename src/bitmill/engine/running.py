"""A request while it runs: its sequence, its proposers, and the draft tokens that it is verifying."""

import time
from collections import deque
from collections.abc import Iterable

from bitmill.engine.batch import ScheduledTokens
from bitmill.engine.kv_cache.sequence import Sequence
from bitmill.engine.limits import MAX_BATCHED_TOKENS
from bitmill.engine.request import Request
from bitmill.engine.sampling import Draws
from bitmill.engine.speculative.proposer import Proposer
from bitmill.engine.vision.prompt_images import Features, PlacedCrop
from bitmill.quant.floats import Floats

_INTERRUPTED = "This answer was interrupted from another request's thread."


class RunningRequest:
    """A request that has a sequence. Between steps, the sequence holds a prefix of the request's tokens."""

    def __init__(
        self, request: Request, group: "RequestGroup", sequence: Sequence, proposers: list[Proposer], vocabulary: int
    ) -> None:
        self._vocabulary = vocabulary
        self.request = request
        self.group = group
        self.sequence = sequence
        self.proposers = proposers
        self.last_step = 0  # In which it was scheduled.
        self.content = request.extra_keys.content(request.tokens[: request.needed])
        self.snapshots: set[int] = set()  # The lengths at which the prefix cache should get a fork.
        self.features: Features = {}  # Of the crops that it is about to compute.
        self._draft_tokens: list[int] = []
        self._before_draft: Sequence | None = None  # A recurrent state cannot be rewound.

    @property
    def uncomputed(self) -> int:
        """The number of its tokens that the model has yet to compute."""
        return self.request.needed - len(self.sequence.ids)

    @property
    def is_decoding(self) -> bool:
        return self.uncomputed == 1 and self.request.answer_length > 0

    @property
    def missing_crops(self) -> list[PlacedCrop]:
        """The crops among its next tokens that the vision tower has yet to encode."""
        if not (images := self.request.images) or self.request.is_done:
            return []
        start = len(self.sequence.ids)
        return [each for each in images.within(start, start + MAX_BATCHED_TOKENS) if each not in self.features]

    def next_chunk(self, max_tokens: int) -> ScheduledTokens:
        """Returns its next uncomputed tokens. A chunk ends where a snapshot is due. It must have no `missing_crops`."""
        start = len(self.sequence.ids)
        stop = min(self.request.needed, start + max_tokens, *self.snapshots)
        features = None
        if images := self.request.images:
            stop = images.chunk_end(start, min(stop, start + MAX_BATCHED_TOKENS))
            features = {each: self.features[each] for each in images.within(start, stop)}
            self.features = {each: own for each, own in self.features.items() if each.stop > start}
        outputs = max(stop - self.request.next_row, 0)
        draws = self._draws([]) if outputs else None
        ids = self.request.tokens[start:stop]
        return ScheduledTokens(self.sequence, ids, outputs, draws=draws, images=images, features=features)

    def chunk_with(self, draft_tokens: list[int]) -> ScheduledTokens:
        self._draft_tokens = draft_tokens
        self._before_draft = self.sequence.fork() if self.sequence.is_recurrent else None
        ids = [self.request.tokens[-1], *draft_tokens]
        return ScheduledTokens(
            self.sequence, ids, len(ids), draws=self._draws(draft_tokens), images=self.request.images
        )

    def start_over(self, sequence: Sequence) -> None:
        self.sequence = sequence
        self.snapshots = set()
        self._draft_tokens = []

    def take(self, hidden: Floats, logits: Iterable[Floats], drawn: Iterable[int | None]) -> bool:
        """Gives the request its rows of a step, and returns whether a snapshot is due."""
        self.request.computed_tokens = min(len(self.sequence.ids), self.request.prompt_length)
        try:
            used = self._verify(hidden, logits, drawn)
        except Exception as error:
            self.request.fail(error)
            return False
        except BaseException:
            self.request.fail(RuntimeError(_INTERRUPTED))
            raise
        if self._draft_tokens and (rejected := len(hidden) - used):
            if self._before_draft:
                self.sequence = self._before_draft  # The accepted tokens are computed again in the next step.
            else:
                self.sequence.rewind(len(self.sequence.ids) - rejected)
        self._draft_tokens = []
        self._before_draft = None
        passed = {point for point in self.snapshots if point <= len(self.sequence.ids)}
        self.snapshots -= passed
        return bool(passed)

    def publish(self) -> None:
        try:
            self.request.publish()
        except Exception as error:
            self.request.fail(error)
        except BaseException:
            self.request.fail(RuntimeError(_INTERRUPTED))
            raise

    def _draws(self, draft_tokens: list[int]) -> Draws | None:
        request = self.request
        return (
            request.sampler.draws(request.tokens, draft_tokens, self._vocabulary) if request.is_sampled_freely else None
        )

    def _verify(self, hidden: Floats, logits: Iterable[Floats], drawn: Iterable[int | None]) -> int:
        """Returns how many rows were used. The row after a draft token counts only if that token was sampled."""
        request = self.request
        request.drafted_tokens += len(self._draft_tokens)
        for row, (own_logits, token) in enumerate(zip(logits, drawn, strict=False)):
            length = len(request.tokens)
            request.take(own_logits, token)
            is_draft = row < len(self._draft_tokens)
            is_accepted = is_draft and request.tokens[length:] == [self._draft_tokens[row]]
            request.accepted_tokens += is_accepted
            if request.is_done:
                return row + 1
            for proposer in self.proposers if len(request.tokens) > length else ():
                proposer.observe(request.tokens[-1], hidden[row])
            if is_draft and not is_accepted:
                return row + 1
        return len(hidden)


class RequestGroup:
    """Requests that were added together, and so have one share of each step between them."""

    def __init__(self, requests: list[Request]) -> None:
        self.waiting = deque(requests)
        self.party = requests[0].extra_keys.salt
        self.arrival = time.monotonic()
        # A request that is computing a prefix of this group's next one, and that prefix's length.
        self.awaited: tuple[RunningRequest, int] | None = None
