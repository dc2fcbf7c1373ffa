"""Keeps one model's KV memory within its budget. The prefix cache gives way first."""

import time
from collections.abc import Iterable

from bitmill.base import memory
from bitmill.engine.kv_cache.block_keys import ExtraKeys
from bitmill.engine.kv_cache.page_pool import PagePool
from bitmill.engine.kv_cache.prefix_cache import PrefixCache
from bitmill.engine.kv_cache.prompt_cache import MIN_TOKENS, PromptCache
from bitmill.engine.kv_cache.sequence import Sequence
from bitmill.engine.memory_limit import MemoryLimit

_SECONDS_PER_MEMORY_CHECK = 1


class KvCacheManager:
    def __init__(
        self, pools: list[PagePool], limit: MemoryLimit | None = None, on_disk: PromptCache | None = None
    ) -> None:
        """The first pool is the model's own, and any other its draft model's."""
        self.budget = 0  # In bytes. The engine sets it.
        self.prefix_cache = PrefixCache()
        self._pools = pools
        self._limit = limit
        self._on_disk = on_disk
        self._memory_checked = 0.0

    @property
    def used_bytes(self) -> int:
        return sum(pool.used_bytes for pool in self._pools)

    def keep(self, extra_keys: ExtraKeys, sequence: Sequence) -> None:
        if self._on_disk:
            self._on_disk.keep(extra_keys, sequence)
        self.prefix_cache.keep(extra_keys, sequence)

    def resume(self, extra_keys: ExtraKeys, tokens: list[int], empty: Sequence) -> tuple[Sequence, int]:
        """As the prefix cache's `resume`, but it first takes from the disk what that has more of."""
        found, agreed = self.prefix_cache.resume(extra_keys, tokens)
        least = len((found or empty).ids) + MIN_TOKENS
        if self._on_disk and (length := self._on_disk.length_at_hand(extra_keys, tokens, least)):
            nbytes = empty.bytes_to_grow(length)
            has_room = (self.make_room(nbytes) or not self.used_bytes) and self.allows(nbytes)
            if has_room:
                self.expect(nbytes)
            if has_room and (restored := self._on_disk.read(extra_keys, tokens[:length])):
                self.prefix_cache.keep(extra_keys, restored.fork())
                return restored, max(agreed, length)
        return found or empty, agreed

    def make_room(self, nbytes: int) -> bool:
        """Evicts from the prefix cache until so many more bytes fit, and returns whether they do."""
        while self.used_bytes + nbytes > self.budget:
            if not self.prefix_cache:
                return False
            self.prefix_cache.evict()
        return True

    def allows(self, growth: int) -> bool:
        """Returns whether so many more bytes are within the model's own limit, which nothing may pass."""
        return not self._limit or self.used_bytes + growth <= self._limit.max_kv_bytes

    def refusal(self, tokens: int) -> MemoryError:
        assert self._limit
        return MemoryError(
            f"The {self._limit.total / 1e9:.3g} GB that this model may hold have no room for more than {tokens:,} "
            "tokens of context. Raise memory_gb, or give kv_bits=8."
        )

    def expect(self, growth: int) -> None:
        """Is told how much the next step may take, so that experts give way first."""
        if self._limit:
            self._limit.leave_for_kv(max(self.used_bytes + growth, sum(pool.held_bytes for pool in self._pools)))

    def would_fit(self, sequences: Iterable[Sequence], growth: int) -> bool:
        """Returns whether these sequences could grow by so many bytes, if all else gave way."""
        pool, *of_draft = self._pools
        room = self.budget - growth - sum(each.used_bytes for each in of_draft)
        return pool.used_bytes <= room or pool.bytes_of(page for each in sequences for page in each.pages) <= room

    def yield_to_other_programs(self) -> None:
        """Frees what the machine is short of. The memory may have gone elsewhere since the budget was set."""
        if time.monotonic() - self._memory_checked > _SECONDS_PER_MEMORY_CHECK:
            self._memory_checked = time.monotonic()
            if self.prefix_cache and (missing := memory.shortage()):
                self.free(missing)
            elif self._limit and self._limit.expert_cache:  # Experts can use what a long request has left.
                for pool in self._pools:
                    pool.trim()

    def shrink_to_budget(self) -> None:
        self.make_room(0)
        for pool in self._pools:
            pool.trim()

    def free(self, nbytes: int) -> None:
        """Returns so many bytes of the prefix cache to the system, or all of it."""
        self.make_room(self.budget - self.used_bytes + nbytes)
        for pool in self._pools:
            pool.trim()
