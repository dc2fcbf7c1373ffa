"""Continuous batching: which requests' rows make up each step. None of its choices can change a request's result."""

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from bitmill.engine.batch import FEW_ROWS, Feed
from bitmill.engine.decoder import Decoder
from bitmill.engine.drafts import Draft
from bitmill.engine.guessing import MOST_GUESSES, Guesser, NGrams, Speculation, StepCost
from bitmill.engine.prefixes import PrefixCache, as_tokens, common_length, snapshot_points
from bitmill.engine.request import Request
from bitmill.engine.sequence import Sequence
from bitmill.engine.slot import Slot

MOST_RUNNING = 64
_PROMPT_ROWS = 512
_PROMPT_ROWS_BESIDE_ANSWERS = 256  # Fewer would read the weights too often, and more would stall the answers.
_WORTH_SHARING = 32  # Tokens.


class Options(NamedTuple):
    budget: int  # Bytes, for all pages.
    guesses: bool = True
    draft: Draft | None = None


class Scheduler:
    """It has no thread. Whoever waits for a request runs the steps, for all requests, unless another thread does."""

    def __init__(self, decoder: Decoder, options: Options) -> None:
        self.options = options
        self._decoder = decoder
        self._cost = StepCost(decoder)
        self._cache = PrefixCache()
        self._waiting: deque[Request] = deque()
        self._running: list[Slot] = []  # The oldest first.
        self._turn = threading.Condition()
        self._is_taken = False
        _schedulers.add(self)

    @property
    def counts(self) -> tuple[int, int]:
        """Of running and of waiting requests."""
        return len(self._running), len(self._waiting)

    @property
    def used_bytes(self) -> int:
        draft = self.options.draft
        return self._decoder.cache.pool.used_bytes + (draft.decoder.cache.pool.used_bytes if draft else 0)

    def submit(self, request: Request) -> None:
        if not request.is_done:
            self._waiting.append(request)

    def cancel(self, *requests: Request) -> None:
        """They end now, or else with the step that is running. The garbage collector may call this."""
        for request in requests:
            request.is_cancelled = not request.is_done
        if any(request.is_cancelled for request in requests):
            self._alone(self._retire, unless=lambda: self._is_taken)

    def finish(self, request: Request) -> None:
        self.run_until(lambda: request.is_done)

    def run_until(self, is_ready: Callable[[], bool]) -> None:
        while not is_ready():
            self._alone(self._step, unless=is_ready)

    def step(self) -> None:
        self._alone(self._step, unless=lambda: False)

    def _alone(self, work: Callable[[], None], unless: Callable[[], bool]) -> None:
        is_mine = False
        try:
            with self._turn:
                self._turn.wait_for(lambda: unless() or not self._is_taken)
                if not unless():
                    is_mine = self._is_taken = True
            if is_mine:
                work()
        finally:
            if is_mine:
                with self._turn:
                    self._is_taken = False
                    self._turn.notify_all()

    def _step(self) -> None:
        try:
            self._admit()
            self._run(self._plan())
        except BaseException:  # Ctrl-C. What was half computed is computed again.
            while self._running:
                self._preempt()
            raise
        self._retire()

    def _retire(self) -> None:
        for slot in [slot for slot in self._running if slot.request.is_done or slot.request.is_cancelled]:
            self._running.remove(slot)
            slot.request.finish_reason = slot.request.finish_reason or "cancelled"
            if not slot.request.error:
                self._cache.keep(slot.sequence)
        for request in [request for request in self._waiting.copy() if request.is_cancelled]:
            self._waiting.remove(request)
            request.finish_reason = request.finish_reason or "cancelled"
        if not self._running:
            self._fits(0)

    # Who runs

    def _admit(self) -> None:
        """In order of arrival, and only when its turn to be read has come, so that it finds the most in the cache."""
        while self._waiting and len(self._running) < MOST_RUNNING:
            if sum(slot.unread for slot in self._running if slot.unread > 1) >= _PROMPT_ROWS:
                return
            request = self._waiting[0]
            if not request.is_done:
                if not (slot := self._slot_for(request)):
                    return
                self._running.append(slot)
            self._waiting.popleft()

    def _slot_for(self, request: Request) -> Slot | None:
        """None if it had better wait: for memory, or for another request to read what the two share."""
        wanted = as_tokens(request.tokens[: request.next_row])
        found, agreed = self._cache.resume(wanted)
        sequence = found or self._decoder.sequence()
        reused = len(sequence.ids)
        for other in self._running:
            shared = common_length(other.prompt, wanted) if other.unread > 1 else 0
            if shared > len(other.sequence.ids) and shared >= reused + _WORTH_SHARING:
                other.snapshots.add(shared)
                return None
        slot = Slot(request, sequence, self._guessers(request))
        promised = sum(each.sequence.bytes_to_grow(each.unread) for each in (*self._running, slot))
        if not self._fits(promised) and self._running:
            return None
        if not request.answer_length and not request.prompt_ratings:
            request.cached_tokens = reused
        points = snapshot_points(sequence, request.prompt_length)
        points |= {agreed} if agreed >= reused + _WORTH_SHARING else set()  # Two prompts have parted here.
        slot.snapshots = {point for point in points if point > reused}
        return slot

    def _guessers(self, request: Request) -> list[Guesser]:
        draft = self.options.draft
        drafts = [draft.guesser(request.tokens, self._decoder, self._cost)] if draft else []
        return [NGrams(request.tokens), *drafts] if self.options.guesses else []

    def _fits(self, more_bytes: int) -> bool:
        """The prefix cache gives way."""
        while self.used_bytes + more_bytes > self.options.budget:
            if not self._cache:
                return False
            self._cache.drop_oldest()
        return True

    def _preempt(self) -> None:
        """The newest request loses its pages, and waits to be computed again."""
        slot = self._running.pop()
        slot.sequence.release()
        slot.guessers.clear()
        self._waiting.appendleft(slot.request)

    # What they are fed

    def _plan(self) -> dict[Slot, Feed]:
        while True:
            feeds = self._unread()
            promised = sum(slot.sequence.bytes_to_grow(slot.unread) for slot in feeds)
            if self._fits(promised) or len(self._running) <= 1:  # Alone, it goes on even past the budget.
                break
            self._preempt()
        rows = sum(len(feed.ids) for feed in feeds.values())
        speculation = Speculation(self._cost, rows)
        for slot in (slot for slot in feeds if slot.guessers and slot.may_guess):
            most = min(MOST_GUESSES, FEW_ROWS - rows, slot.request.most_tokens - slot.request.answer_length - 1)
            if most > 0 and (guesses := speculation.guesses(slot.guessers, most)):
                more = slot.sequence.bytes_to_grow(1 + len(guesses)) - slot.sequence.bytes_to_grow(1)
                if self._fits(promised + more) or len(feeds) == 1:
                    feeds[slot] = slot.feed_with(guesses)
                    promised += more
                    rows += len(guesses)
        return feeds

    def _unread(self) -> dict[Slot, Feed]:
        """A row for each answer, and pieces of prompts."""
        is_answering = any(slot.may_guess for slot in self._running)
        room = _PROMPT_ROWS_BESIDE_ANSWERS if is_answering else _PROMPT_ROWS
        outputs = FEW_ROWS  # Logits are large.
        feeds = {}
        for slot in self._running:
            if slot.unread == 1:
                feeds[slot] = slot.feed(1, 1)
            elif room and outputs:
                feeds[slot] = feed = slot.feed(room, outputs)
                room -= len(feed.ids)
                outputs -= feed.outputs
        return feeds

    def _run(self, feeds: dict[Slot, Feed]) -> None:
        try:
            hidden, logits = self._decoder.forward(list(feeds.values()))
        except Exception as error:
            self._find_the_fault(feeds, error)
            return
        first = 0
        for slot, feed in feeds.items():
            rows = slice(first, first + feed.outputs)
            first = rows.stop
            if slot.take(feed, hidden[rows], logits[rows]):
                self._cache.keep(slot.sequence.fork())

    def _find_the_fault(self, feeds: dict[Slot, Feed], error: Exception) -> None:
        """Each request is tried alone."""
        for slot in feeds:
            if len(feeds) == 1:
                slot.request.fail(error)
            else:
                slot.start_over(self._resumed(slot.request))
                self._run({slot: slot.feed(slot.unread, FEW_ROWS)})

    def _resumed(self, request: Request) -> Sequence:
        return self._cache.resume(as_tokens(request.tokens[: request.next_row]))[0] or self._decoder.sequence()

    def _after_fork(self) -> None:
        self._turn = threading.Condition()
        if self._is_taken:  # By a thread that this process lacks.
            self._is_taken = False
            self._running = []
            self._waiting.clear()
            self._cache = PrefixCache()


_schedulers: weakref.WeakSet[Scheduler] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: list(map(Scheduler._after_fork, _schedulers)))
