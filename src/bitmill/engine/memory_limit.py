"""All the memory that one model may hold, and how its experts and its KV cache share what its other weights leave."""

from dataclasses import dataclass

from bitmill.engine.offload.expert_cache import ExpertCache

_KV_SHARE = 0.1  # Of the whole, where experts could use the rest.


@dataclass
class MemoryLimit:
    total: int
    fixed: int  # The weights that stay in memory, and the scratch memory of a step.
    expert_cache: ExpertCache | None = None

    @property
    def max_kv_bytes(self) -> int:
        return self.total - self.fixed - (self.expert_cache.min_bytes if self.expert_cache else 0)

    @property
    def kv_budget(self) -> int:
        """The default. A request that is alone may go on to `max_kv_bytes`."""
        return min(int(self.total * _KV_SHARE), self.max_kv_bytes) if self.expert_cache else self.max_kv_bytes

    def reserve(self, nbytes: int, what: str) -> None:
        """Counts weights that are loaded later. Experts give way at the next step."""
        if nbytes >= self.max_kv_bytes:
            raise MemoryError(
                f"{what} needs {nbytes / 1e9:.3g} GB, and the {self.total / 1e9:.3g} GB that the model may hold have "
                "no room for it. Raise memory_gb."
            )
        self.fixed += nbytes

    def leave_for_kv(self, nbytes: int) -> None:
        if self.expert_cache:
            self.expert_cache.resize(self.total - self.fixed - nbytes)
