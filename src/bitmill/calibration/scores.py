"""Compares a quantized model with its float one, each run by the decoder a layer at a time."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from bitmill.llm.checkpoint import Checkpoint
from bitmill.llm.config import Config
from bitmill.llm.graph import Graph
from bitmill.llm.kv_cache import KvCache, placed, require_within_range
from bitmill.llm.parts import Parts
from bitmill.llm.perplexity import ROWS_AT_ONCE, log_softmax
from bitmill.quant.floats import Floats
from bitmill.runtime.plan import Plan


class Run:
    """A model's last hidden states, where perplexity is scored: in the second half of each window."""

    def __init__(
        self, checkpoint: Checkpoint, config: Config, windows: NDArray[np.int64], advance: Callable[[], None]
    ) -> None:
        parts, cache, length = Parts(checkpoint, "auto"), KvCache(config), windows.shape[1]
        graph, hidden = Graph(config, parts), np.empty((*windows.shape, config.width), np.float32)
        tokens = placed(windows)
        cache.reserve(length)
        for layer in range(-1, config.layers):
            plan = Plan(graph.lookup() if layer < 0 else graph.layer(layer))
            for states, window in zip(hidden, tokens, strict=True):
                plan(length, states, window, cache.addresses)
            require_within_range(tokens)
            advance()
        self._output, self._vocabulary = Plan(graph.output()), config.vocabulary
        parts.require_all_used()
        if not np.isfinite(hidden).all():
            raise parts.refuse("its output is not finite, so its weights are damaged or overflow float32.")
        self._hidden = np.concatenate(hidden[:, length // 2 : -1])
        self.following = windows[:, length // 2 + 1 :].ravel()

    def logits(self) -> Iterator[Floats]:
        for first in range(0, len(self._hidden), ROWS_AT_ONCE):
            part = self._hidden[first : first + ROWS_AT_ONCE]
            self._output(len(part), part, d=(logits := np.empty((len(part), self._vocabulary), np.float32)))
            yield logits


def compare(exact: Run, rounded: Run) -> tuple[float, float, float]:
    """Both perplexities, and the mean KL divergence."""
    rows, first = [], 0
    for pair in zip(exact.logits(), rounded.logits(), strict=True):
        right = np.arange(len(pair[0])), exact.following[first : first + len(pair[0])]
        rows.append([*(-log_softmax(logits)[right] for logits in pair), divergences(*pair)])
        first += len(pair[0])
    exact_loss, rounded_loss, divergence = np.concatenate(rows, axis=1).mean(axis=1, dtype=np.float64)
    return float(np.exp(exact_loss)), float(np.exp(rounded_loss)), float(divergence)


def divergences(exact: Floats, other: Floats) -> Floats:
    """KL(exact, other) for each row of logits, in nats."""
    expected = log_softmax(exact)
    found: Floats = (np.exp(expected) * (expected - log_softmax(other))).sum(axis=1).clip(0)
    return found
