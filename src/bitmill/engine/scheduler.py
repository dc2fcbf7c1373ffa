"""The scheduler chooses the tokens of each step: continuous batching, with chunked prefill and preemption.

It holds only policy. None of its choices can change a request's result.
"""

from collections import Counter, deque
from itertools import filterfalse

from bitmill.engine.batch import ScheduledTokens
from bitmill.engine.fairness import fair_order, least_served_first, prefill_shares
from bitmill.engine.kv_cache.block_keys import common_length
from bitmill.engine.kv_cache.manager import KvCacheManager
from bitmill.engine.kv_cache.prefix_cache import snapshot_points
from bitmill.engine.kv_cache.sequence import Sequence
from bitmill.engine.limits import MAX_BATCHED_TOKENS, MAX_LOGIT_ROWS, MAX_NUM_SEQS, MAX_PREFILL_CHUNK
from bitmill.engine.loaded_model import LoadedModel
from bitmill.engine.request import Request
from bitmill.engine.running import RequestGroup, RunningRequest
from bitmill.engine.speculative.draft_model import Drafting
from bitmill.engine.speculative.planner import DraftPlanner
from bitmill.engine.speculative.prompt_lookup import PromptLookup
from bitmill.engine.speculative.proposer import MAX_DRAFT_TOKENS, Proposer
from bitmill.engine.speculative.step_cost import StepCost

_MIN_SHARED_TOKENS = 32  # A shorter common prefix is not worth a wait or a snapshot.

Schedule = dict[RunningRequest, ScheduledTokens]


class Scheduler:
    """Any thread may call `add`. The engine lets one thread at a time call the rest."""

    def __init__(self, model: LoadedModel, kv_cache: KvCacheManager) -> None:
        self._model = model
        self._kv_cache = kv_cache
        self.cost = StepCost(model.decoder)
        self._drafting = model.draft and Drafting(model.draft, model.decoder, self.cost, kv_cache.prefix_cache)
        self._waiting: dict[RequestGroup, None] = {}
        self._running: list[RunningRequest] = []  # The oldest first.
        self._short_of_memory: Request | None = None  # It waits until another request ends.
        self._steps = 0

    @property
    def has_work(self) -> bool:
        return bool(self._running or self._waiting)

    @property
    def is_only_decoding(self) -> bool:
        return bool(self._running) and not self._waiting and all(each.is_decoding for each in self._running)

    @property
    def counts(self) -> tuple[int, int]:
        """The numbers of running and of waiting requests."""
        return len(self._running), sum(len(group.waiting) for group in list(self._waiting))

    @property
    def waiting_for_crops(self) -> list[RunningRequest]:
        waiting = [each for each in self._running if each.missing_crops]
        return least_served_first(waiting) if waiting else []

    def add(self, requests: list[Request]) -> None:
        self._waiting[RequestGroup(requests)] = None

    def schedule(self) -> Schedule:
        """Admits what fits, preempts what does not, and returns each request's tokens for the next step."""
        self._admit()
        while True:
            scheduled = self._uncomputed_tokens()
            growth = sum(chunk.sequence.bytes_to_grow(len(chunk.ids)) for chunk in scheduled.values())
            if self._kv_cache.make_room(growth) or len(self._running) <= 1:  # Alone, it goes on past the budget.
                break
            self._preempt(fair_order(self._running)[-1])
        if not self._kv_cache.allows(growth):
            for running in scheduled:
                running.request.fail(self._kv_cache.refusal(len(running.sequence.ids)))
            return {}
        self._kv_cache.expect(self._add_draft_tokens(scheduled, growth))
        self._steps += 1
        for running in scheduled:
            running.last_step = self._steps
        return scheduled

    def retire(self) -> None:
        """Removes the requests that are done or aborted. Their sequences go to the prefix cache."""
        for running in [each for each in self._running if each.request.is_done or each.request.is_aborted]:
            request = running.request
            self._running.remove(running)
            self._short_of_memory = None
            request.finish_reason = request.finish_reason or "cancelled"
            if request.fills_prefix_cache and not request.error:
                self._kv_cache.keep(request.extra_keys, running.sequence)
                for proposer in running.proposers:
                    proposer.retire()
        for group in list(self._waiting):
            if ended := [request for request in group.waiting if request.is_aborted or request.is_done]:
                group.waiting = deque(filterfalse(set(ended).__contains__, group.waiting))
            for request in ended:
                request.finish_reason = request.finish_reason or "cancelled"
            if not group.waiting:
                del self._waiting[group]
            if group.awaited and group.awaited[0] not in self._running:
                group.awaited = None
        if not self._running:
            self._kv_cache.make_room(0)

    def preempt_all(self) -> None:
        while self._running:
            self._preempt(self._running[-1])

    def resumed_sequence(self, request: Request) -> tuple[Sequence, int]:
        """Returns a sequence with all of the request that is cached, and how far any cached one agrees with it."""
        tokens = request.tokens[: request.next_row]
        return self._kv_cache.resume(request.extra_keys, tokens, self._model.decoder.sequence())

    # Which requests run

    def _admit(self) -> None:
        """Starts waiting requests. The party, and then the group, with the fewest running goes first."""
        groups = [group for group in list(self._waiting) if self._may_start(group)]
        while groups:
            by_party = Counter(each.group.party for each in self._running)
            by_group = Counter(each.group for each in self._running)
            group = min(groups, key=lambda each: (by_party[each.party], by_group[each], each.arrival))
            if (request := group.waiting[0]) is self._short_of_memory and self._running:
                return
            if running := self._start(request, group):
                if not self._make_room_for(running):
                    self._short_of_memory = request
                    return
                self._running.append(running)
                group.waiting.remove(request)
            if not self._may_start(group):
                groups.remove(group)

    def _may_start(self, group: RequestGroup) -> bool:
        """A request starts only when its prefill can begin, so that it finds the most in the prefix cache."""
        if group.awaited and len(group.awaited[0].sequence.ids) < group.awaited[1]:
            return False
        group.awaited = None
        uncomputed = [each.uncomputed for each in self._running if each.group is group]
        in_prefill = sum(count for count in uncomputed if count > 1)
        return bool(group.waiting) and len(uncomputed) < MAX_NUM_SEQS and in_prefill < MAX_BATCHED_TOKENS

    def _start(self, request: Request, group: RequestGroup) -> RunningRequest | None:
        """Returns None if the request had better wait for another to compute the prefix that the two share."""
        sequence, agreed = self.resumed_sequence(request)
        reused = len(sequence.ids)
        running = RunningRequest(request, group, sequence, self._proposers(request), self._model.graph.vocabulary)
        for other in self._running:
            if other.uncomputed > 1 and other.group.party == group.party:
                shared = common_length(other.content, running.content[: request.next_row])
                if shared > len(other.sequence.ids) and shared >= reused + _MIN_SHARED_TOKENS:
                    other.snapshots.add(shared)
                    group.awaited = (other, shared)
                    return None
        if not request.answer_length and not request.prompt_logprobs:
            request.cached_tokens = reused
        points = snapshot_points(sequence, request.prompt_length) if request.fills_prefix_cache else set()
        points |= {agreed} if agreed >= reused + _MIN_SHARED_TOKENS else set()  # Two prompts have parted here.
        if request.images and request.fills_prefix_cache and sequence.reach < request.images.stop:
            points.add(request.images.stop)  # Another question about the same images parts after them.
        running.snapshots = {point for point in points if point > reused}
        return running

    def _make_room_for(self, new: RunningRequest) -> bool:
        """Preempts those with more than their share, if that is enough. The prefix cache gives way later, as needed."""
        order = fair_order([*self._running, new])
        count = len(order)
        while count > 1 and not self._would_fit(order[:count]):
            count -= 1
            if order[count] is new:
                return False
        for victim in reversed(order[count:]):
            self._preempt(victim)
        return True

    def _would_fit(self, requests: list[RunningRequest]) -> bool:
        growth = sum(each.sequence.bytes_to_grow(each.uncomputed) for each in requests)
        return self._kv_cache.would_fit((each.sequence for each in requests), growth)

    def _proposers(self, request: Request) -> list[Proposer]:
        if self._model.options.draft is None or request.max_tokens <= 2:  # The first token and the last have no draft.
            return []
        return [PromptLookup(request.tokens), *([self._drafting.proposer(request)] if self._drafting else [])]

    def _preempt(self, running: RunningRequest) -> None:
        """Takes a request's pages away. It waits, and is then computed again."""
        running.group.waiting.appendleft(running.request)
        self._waiting[running.group] = None
        self._running.remove(running)
        running.sequence.release()
        running.proposers.clear()

    # Which of their tokens

    def _uncomputed_tokens(self) -> Schedule:
        """Returns one token for each request in decode, and chunks for those in prefill."""
        ready = [each for each in self._running if not each.missing_crops]
        decoding = [each for each in ready if each.uncomputed == 1]
        if len(decoding) > MAX_NUM_SEQS:
            decoding = least_served_first(decoding)[:MAX_NUM_SEQS]
        room = MAX_PREFILL_CHUNK if any(each.is_decoding for each in decoding) else MAX_BATCHED_TOKENS
        shares = prefill_shares([each for each in ready if each.uncomputed > 1], room)
        scheduled = {each: each.next_chunk(1) for each in decoding}
        return scheduled | {each: each.next_chunk(shares[each]) for each in least_served_first(shares)[:MAX_NUM_SEQS]}

    def _add_draft_tokens(self, scheduled: Schedule, growth: int) -> int:
        """Returns by how many bytes the step may now grow the KV cache."""
        rows = sum(len(chunk.ids) for chunk in scheduled.values())
        planner = DraftPlanner(self.cost, rows)
        for running in (each for each in scheduled if each.proposers and each.is_decoding):
            left = running.request.max_tokens - running.request.answer_length - 1
            max_count = min(MAX_DRAFT_TOKENS, MAX_LOGIT_ROWS - rows, left)
            if max_count > 0 and (tokens := planner.draft_tokens(running.proposers, running.sequence, max_count)):
                more = running.sequence.bytes_to_grow(1 + len(tokens)) - running.sequence.bytes_to_grow(1)
                if self._kv_cache.make_room(growth + more) or (
                    len(scheduled) == 1 and self._kv_cache.allows(growth + more)
                ):
                    scheduled[running] = running.chunk_with(tokens)
                    growth += more
                    rows += len(tokens)
        return growth
