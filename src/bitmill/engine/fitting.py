"""Whether a model fits its memory whole, with its experts on disk, or not at all."""

import os
import warnings
from dataclasses import dataclass

from bitmill.base import memory
from bitmill.checkpoints import recipe
from bitmill.checkpoints.checkpoint import Checkpoint
from bitmill.checkpoints.store.packed_file import PackedFile
from bitmill.engine.decoder import Decoder
from bitmill.engine.load_options import LoadOptions
from bitmill.engine.memory_limit import MemoryLimit
from bitmill.graph.packing import MAX_LOADERS
from bitmill.graph.weights import Weights

_USUAL_CONTEXT = 4096  # Tokens. A mixture stays whole only if that leaves room for so many.
_MIN_CONTEXT = 64
_AVAILABLE_SHARE = 0.85
_COPIES_WHILE_PACKING = 4  # Of a layer.


@dataclass(frozen=True)
class Fitting:
    name: str | os.PathLike[str]
    source: Checkpoint
    bits: int | str | None
    options: LoadOptions
    held_bytes: int  # Of the models that are loaded already.
    draft_bytes: int = 0

    @property
    def kv_bits(self) -> int:
        return int(self.options.kv_bits)

    @property
    def estimated_bytes(self) -> int:
        return recipe.estimated_bytes(self.source, self.bits)

    @property
    def room(self) -> int:
        """The most that it may hold, beside the other models."""
        machine = memory.usable_memory() - self.held_bytes
        return machine if self.options.memory_gb is None else min(int(self.options.memory_gb * 1e9), machine)

    @property
    def comfortable_room(self) -> int:
        """Unless told a size, it leaves other programs theirs."""
        return self.room if self.options.memory_gb else memory.room_for_weights() - self.held_bytes

    @property
    def loaders(self) -> int:
        """The number of layers that may be packed at once."""
        layer_bytes = self.estimated_bytes // max(len(self.source.graph().layer_stages), 1)
        return min(max(self.comfortable_room // (_COPIES_WHILE_PACKING * layer_bytes + 1), 1), MAX_LOADERS)

    def refuse_if_hopeless(self) -> None:
        """Comes before any work."""
        can_offload = self.source.predicts
        self._require(int(self.estimated_bytes * (1 - self.source.expert_share * can_offload)) + self.draft_bytes)

    def require_whole(self, problem: OSError) -> None:
        """Comes before a model is packed in memory, because the cache cannot take it."""
        if self.estimated_bytes + self.draft_bytes > self.room:
            raise OSError(
                problem.errno,
                f"{self.name} does not fit in {self.room / 1e9:.3g} GB, and the cache cannot keep its experts: "
                f"{problem.strerror}. Make room, or set BITMILL_CACHE_DIR or BITMILL_CACHE_GB.",
            )

    def must_offload(self, file: PackedFile) -> bool:
        if not file.experts or not self.source.predicts:
            return False
        if self.options.memory_gb:
            return not self.has_room(Decoder(file.graph, file.weights, self.kv_bits), self.draft_bytes)
        return file.weights.nbytes + self.draft_bytes > self.comfortable_room

    def has_room(self, decoder: Decoder, more_bytes: int) -> bool:
        """Returns whether all its weights fit, with so many more bytes."""
        running = decoder.scratch_bytes + self._kv_bytes(decoder, _USUAL_CONTEXT) if self.options.memory_gb else 0
        return decoder.weights.nbytes + more_bytes + running <= self.comfortable_room

    def limit_of(self, decoder: Decoder, drafter: Weights | None) -> MemoryLimit | None:
        """Refuses a model that leaves no room to run."""
        cache = decoder.expert_cache
        if not cache and not self.options.memory_gb:
            return None
        stacks = {
            id(each): each.nbytes for weights in (decoder.weights, drafter or Weights()) for each in weights.stacks
        }
        fixed = sum(stacks.values()) - (decoder.weights.expert_bytes if cache else 0) + decoder.scratch_bytes
        least = fixed + (cache.min_bytes if cache else 0) + self._kv_bytes(decoder, _MIN_CONTEXT)
        self._require(least)
        available = min(int(memory.available_memory() * _AVAILABLE_SHARE), self.comfortable_room)
        usual = min(least + self._kv_bytes(decoder, _USUAL_CONTEXT), self.room)
        limit = MemoryLimit(self.room if self.options.memory_gb else max(available, usual), fixed, cache)
        limit.leave_for_kv(0)
        if cache:
            self._announce(decoder.weights, limit)
        return limit

    def _kv_bytes(self, decoder: Decoder, tokens: int) -> int:
        stated = int((self.options.kv_gb or 0) * 1e9)
        return stated or decoder.sequence().bytes_to_grow(min(tokens, decoder.graph.context))

    def _announce(self, weights: Weights, limit: MemoryLimit) -> None:
        share = min((limit.total - limit.fixed) / weights.expert_bytes, 1)
        warnings.warn(
            f"{self.name} takes {weights.nbytes / 1e9:.3g} GB, and may hold {limit.total / 1e9:.3g} GB with its "
            f"context. So up to {share:.0%} of its experts stay in memory, and the others are read from disk as they "
            "are needed. That is slower, and gives the same answers.",
            stacklevel=2,
        )

    def _require(self, needed: int) -> None:
        if needed <= self.room:
            return
        start = f"{self.name} needs about {needed / 1e9:.3g} GB"
        if self.source.expert_share and self.source.predicts:
            start += ", even with its experts on disk"
        if self.options.memory_gb and self.room == int(self.options.memory_gb * 1e9):
            problem = f"{start}, and memory_gb is {self.options.memory_gb:g}. Raise it, or choose fewer bits."
        elif self.held_bytes:
            problem = (
                f"{start}, and the models that are loaded before it leave {max(self.room, 0) / 1e9:.3g} GB. "
                "Load fewer models, or choose fewer bits."
            )
        else:
            problem = f"{start}, and this process may use {self.room / 1e9:.3g} GB. Choose fewer bits."
        floats = None if self.source.is_quantized else self.source.float_weights
        beside = max(needed - self.estimated_bytes, 0)
        advice = recipe.width_that_fits(str(self.name), self.comfortable_room - beside, floats)
        raise MemoryError(f"{problem} As it is, it does not fit. {advice}")
