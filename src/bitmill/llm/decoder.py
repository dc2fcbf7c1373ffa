"""Runs a model's graph on tokens."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from bitmill.llm.checkpoint import Progress
from bitmill.llm.config import Config
from bitmill.llm.graph import Graph
from bitmill.llm.kv_cache import KvCache, placed, require_within_range
from bitmill.llm.parts import Parts
from bitmill.quant.floats import Floats
from bitmill.runtime.plan import Plan

_ROWS_AT_ONCE = 512


class Decoder:
    def __init__(self, config: Config, parts: Parts, progress: Progress = lambda *_: None) -> None:
        self.config, self._parts = config, parts
        graph = Graph(config, parts)
        stages = [graph.lookup()]
        for layer in range(config.layers):
            stages.append(graph.layer(layer))
            progress("Loading", layer + 1, config.layers)
        output = graph.output()
        parts.require_all_used()

        self.nbytes, self.bits_per_weight = parts.nbytes, 8 * parts.nbytes / parts.weights
        # Many rows go a layer at a time, which leaves room for Ctrl-C. One token is one native call.
        self._stages, self._output = list(map(Plan, stages)), Plan(output)
        self._whole = Plan([step for stage in (*stages, output) for step in stage])
        # Of a prompt's other tokens, only keys and values are needed from the last layer.
        self._caching_stages = [*self._stages[:-1], Plan(graph.until_cached(stages[-1]))]
        self._ending = Plan(stages[-1] + output)

    def __reduce__(self) -> tuple[type["Decoder"], tuple[Config, Parts]]:
        return Decoder, (self.config, self._parts)

    def hidden_states(self, ids: Sequence[int], cache: KvCache) -> Floats:
        """Appends the tokens to the cache, and returns what the last layer makes of each."""
        hidden = np.empty((len(ids), self.config.width), np.float32)
        for first in range(0, len(ids), _ROWS_AT_ONCE):
            self._append(self._stages, ids[first : first + _ROWS_AT_ONCE], hidden[first:], cache)
        return hidden

    def logits(self, hidden: Floats) -> Floats:
        logits = np.empty((len(hidden), self.config.vocabulary), np.float32)
        self._output(len(hidden), np.ascontiguousarray(hidden), d=logits)
        return logits

    def next_logits(self, ids: Sequence[int], cache: KvCache) -> Floats:
        """Appends the tokens to the cache, and returns the logits of the one to follow."""
        hidden = np.empty((min(len(ids), _ROWS_AT_ONCE), self.config.width), np.float32)
        logits = np.empty(self.config.vocabulary, np.float32)
        if len(ids) == 1:
            self._whole(1, hidden, tokens := self._place(ids, cache), cache.addresses, logits)
            require_within_range(tokens)
            cache.ids += ids
            return logits
        for first in range(0, len(ids), _ROWS_AT_ONCE):
            tokens = self._append(self._caching_stages, ids[first : first + _ROWS_AT_ONCE], hidden, cache)
        self._ending(1, hidden[len(tokens) - 1], tokens[-1], cache.addresses, logits)
        return logits

    def _append(self, stages: list[Plan], ids: Sequence[int], hidden: Floats, cache: KvCache) -> NDArray[np.int64]:
        tokens = self._place(ids, cache)
        for stage in stages:
            stage(len(ids), hidden, tokens, cache.addresses)
        require_within_range(tokens)
        cache.ids += ids
        return tokens

    def _place(self, ids: Sequence[int], cache: KvCache) -> NDArray[np.int64]:
        """Each token's id and position."""
        assert 0 <= min(ids) <= max(ids) < self.config.vocabulary and len(cache.ids) + len(ids) <= self.config.context
        cache.reserve(len(cache.ids) + len(ids))
        return placed(ids, len(cache.ids))
