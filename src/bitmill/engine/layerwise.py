"""Runs a model that is too large to load whole. Each layer is loaded, run on all the tokens, and dropped."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from bitmill.checkpoints.checkpoint import Checkpoint
from bitmill.engine.batch import Batch, ModelCache, ScheduledTokens
from bitmill.engine.limits import MAX_LOGIT_ROWS
from bitmill.graph.lowering import Lowering
from bitmill.graph.operations import Operation
from bitmill.graph.weights import Weights
from bitmill.quant.floats import Floats
from bitmill.runtime.step import Step


class LayerwiseDecoder:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.graph = checkpoint.graph()
        self._tensors = checkpoint.tensors
        self._lowering = Lowering(self.graph)
        self._output = self._lowering.output_plan(self._load(self.graph.stages[-1]))

    def hidden_states(self, prompts: NDArray[np.int64], after_layer: Callable[[], None]) -> Floats:
        """Returns [prompt][position][column], after the last layer."""
        lowering = self._lowering
        cache = ModelCache(lowering, Weights().load(self.graph, lowering.look_ups, self._tensors, "auto"))
        batch = Batch(cache, [ScheduledTokens(cache.sequence(), ids) for ids in prompts.tolist()])
        hidden = np.empty((prompts.size, lowering.hidden.width), np.float32)
        for stage in self.graph.stages[:-1]:
            lowering.plan(self._load(stage), lowering.hidden)(batch.rows, batch.tokens, batch.given, hidden)
            after_layer()
        return hidden.reshape(*prompts.shape, -1)

    def logits(self, hidden: Floats) -> Iterator[Floats]:
        """Yields the logits of these rows, in parts."""
        for first in range(0, len(hidden), MAX_LOGIT_ROWS):
            part = hidden[first : first + MAX_LOGIT_ROWS]
            logits = np.empty((len(part), self.graph.vocabulary), np.float32)
            self._output(len(part), part, logits)
            yield logits

    def _load(self, stage: list[Operation]) -> list[Step]:
        return self._lowering.stage(stage, Weights().load(self.graph, stage, self._tensors, "auto"))
