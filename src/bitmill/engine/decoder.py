"""Runs a model's graph on tokens. Generation, perplexity and the benchmarks all go through here."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bitmill.base.progress import Progress, silently
from bitmill.engine.batch import Batch, ModelCache, ScheduledTokens, batches
from bitmill.engine.kv_cache.sequence import Sequence
from bitmill.engine.limits import MAX_LOGIT_ROWS
from bitmill.engine.offload.expert_cache import ExpertCache
from bitmill.engine.sampling import DRAWS, Draws, no_draws
from bitmill.graph.lowering import Lowering, remembers
from bitmill.graph.packing import Packing
from bitmill.graph.recording import Graph
from bitmill.graph.tensors import LazyTensors
from bitmill.graph.weights import Weights
from bitmill.kernels.sampling import draw
from bitmill.quant.floats import Floats
from bitmill.runtime.plan import Plan
from bitmill.runtime.step import Step
from bitmill.simd.types import F32

_WEIGHTS_PER_SCRATCH = 8  # In bytes, at least. With too little scratch, a prompt reads the weights again and again.


class _StagePlans(NamedTuple):
    stages: list[Plan | None]  # The embedding's, and each layer's.
    caching: Plan | None  # For rows that are not wanted, in the last layer that remembers them.


class PreparedStep:
    """A step whose every row is wanted. Any thread may `run` it, which is one native call. Then `finish` it."""

    def __init__(self, decoder: "Decoder", call: Callable[..., None], chunks: list[ScheduledTokens]) -> None:
        lowering = decoder.cache.lowering
        self._chunks = chunks
        self._batch = batch = Batch(decoder.cache, chunks)
        self._hidden = np.empty((batch.rows, lowering.hidden.width), np.float32)
        self._logits = np.empty((batch.rows, lowering.output.width), np.float32)
        self._draws = _joined_draws(chunks)
        self.run = partial(call, batch.rows, batch.tokens, batch.given, self._hidden, self._logits, self._draws)

    def finish(self) -> tuple[Floats, Floats]:
        self._batch.commit()
        _hand_out(self._draws, self._chunks)
        return self._hidden, self._logits


class Decoder:
    """A row's bits depend only on its sequence's tokens: not on the other rows, nor on how it was cut into steps."""

    def __init__(
        self,
        graph: Graph,
        weights: Weights,
        kv_bits: int = 16,
        target: "Decoder | None" = None,
        expert_cache: ExpertCache | None = None,
    ) -> None:
        """A drafter may run on the sequences of its `target`."""
        self.graph = graph
        self.weights = weights
        self.expert_cache = expert_cache
        self._pickled = (graph, weights, kv_bits, target)
        lowering = Lowering(graph, kv_bits, target=target.cache.lowering if target else None)
        pool = target.cache.pool if target and lowering.borrows_pages else None
        self.cache: ModelCache = ModelCache(lowering, weights, pool)
        self._hidden_width = lowering.hidden.width
        self._output_width = lowering.output.width
        *stages, output = (lowering.stage(stage, weights) for stage in graph.stages)
        output += [draw.step(lowering.output, DRAWS)] if graph.predicts else []
        self._plan = plan = partial(lowering.plan, scratch_budget=weights.nbytes // _WEIGHTS_PER_SCRATCH)
        self._stages = stages
        # Past the last layer that later tokens depend on, only wanted rows need go.
        last = max((index for index, stage in enumerate(graph.stages) if any(map(remembers, stage))), default=0)
        self._caching = lowering.until_cached(graph.stages[last], weights) if last else None
        self._first_wanted = last + 1 if self._caching is None else last
        self._plans = self._stage_plans(stages)
        self._for_images: tuple[Plan, _StagePlans] | None = None
        self._output = lowering.output_plan(output, DRAWS)
        self._layer_steps = [step for stage in stages for step in stage]
        self._whole = plan([*self._layer_steps, *output], lowering.hidden, lowering.output, DRAWS)

    @staticmethod
    def load(
        graph: Graph, tensors: LazyTensors, kernel: str = "auto", progress: Progress = silently, kv_bits: int = 16
    ) -> "Decoder":
        """Packs all the weights in memory, and caches nothing."""
        return Decoder(graph, Packing(graph, tensors, kernel, progress, kv_bits).whole(), kv_bits)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.expert_cache:
            raise TypeError("This model reads its experts from disk, so it cannot be pickled. Load it in each process.")
        return Decoder, self._pickled

    @property
    def scratch_bytes(self) -> int:
        """The most that a step takes, besides weights and pages."""
        plans = list(filter(None, self._plans.stages))
        layers = max(plan.fixed_scratch + plan.scratch_per_row * plan.rows_at_once for plan in plans)
        return max(layers, self._whole.fixed_scratch) + MAX_LOGIT_ROWS * self._output_width * F32.nbytes

    def sequence(self) -> Sequence:
        return self.cache.sequence()

    def step(self, chunks: list[ScheduledTokens]) -> Floats:
        """Appends the tokens to their sequences. For each wanted row in turn, returns the logits of the next token."""
        return self.forward(chunks)[1]

    def forward(self, chunks: list[ScheduledTokens]) -> tuple[Floats, Floats]:
        """Runs a `step`, and returns those rows' last hidden states before their logits. It also makes any draws."""
        rows = sum(len(chunk.ids) for chunk in chunks)
        if 0 < rows <= MAX_LOGIT_ROWS and all(each.outputs == len(each.ids) and not each.features for each in chunks):
            prepared = self.prepare(chunks)
            prepared.run()
            return prepared.finish()
        hidden = self.hidden_states(chunks)
        draws = _joined_draws(chunks)
        logits = self.logits(hidden, draws)
        _hand_out(draws, chunks)
        return hidden, logits

    def prepare(self, chunks: list[ScheduledTokens]) -> PreparedStep:
        self._check(chunks)
        return PreparedStep(self, partial(self._call, self._whole), chunks)

    def hidden_states(self, chunks: list[ScheduledTokens]) -> Floats:
        """Runs a `step`, but stops after the last layer."""
        return np.concatenate([rows for rows in self.layer_by_layer(chunks) if rows is not None])

    def last_hidden_state(self, chunk: ScheduledTokens) -> Floats:
        """Returns the last row of `hidden_states`, for so few tokens that they go as one native call."""
        self._check([chunk])
        batch = Batch(self.cache, [chunk])
        hidden = np.empty((batch.rows, self._hidden_width), np.float32)
        self._call(self._layers, batch.rows, batch.tokens, batch.given, hidden)
        batch.commit()
        return hidden[-1:]

    def layer_by_layer(self, chunks: list[ScheduledTokens]) -> Iterator[Floats | None]:
        """Yields the rows of `hidden_states` in parts, and None between layers, where other work may take a turn."""
        self._check(chunks)
        yield np.empty((0, self._hidden_width), np.float32)
        for batch in batches(self.cache, chunks):
            yield from self._through_layers(batch)

    def logits(self, hidden: Floats, draws: Draws | None = None) -> Floats:
        logits = np.empty((len(hidden), self._output_width), np.float32)
        self._output(
            len(hidden), np.ascontiguousarray(hidden), logits, no_draws(len(hidden)) if draws is None else draws
        )
        return logits

    def _through_layers(self, batch: Batch) -> Iterator[Floats | None]:
        tokens, given, images = batch.tokens, batch.given, batch.image_rows
        hidden = np.empty((batch.rows, self._hidden_width), np.float32)
        stream = np.s_[:, : self.graph.hidden_size]
        plans = self._plans

        def run(plan: Plan | None, layer: int) -> None:
            if plan:
                self._call(plan, len(hidden), images.tokens_in(layer, tokens) if images else tokens, given, hidden)

        if images:
            embedding, plans = self._image_plans(bool(images.bidirectional_layers))
            run(embedding, -1)
            images.embed(hidden[stream])
        for layer, plan in enumerate([*plans.stages, None], -1):
            if layer + 1 == self._first_wanted and len(wanted := batch.wanted_rows) < batch.rows:
                run(plans.caching, layer)
                tokens, given, hidden = tokens[wanted], given[wanted], hidden[wanted]
                if images:
                    images.keep(wanted)
            run(plan, layer)
            if images and plan:
                images.add_after(layer, hidden[stream])
            yield None
        yield hidden

    def _stage_plans(self, stages: list[list[Step]], *, uncut: bool = False) -> _StagePlans:
        hidden = self.cache.lowering.hidden
        *plans, caching = (self._plan(each, hidden, uncut=uncut) if each else None for each in (*stages, self._caching))
        return _StagePlans(plans, caching)

    def _image_plans(self, is_bidirectional: bool) -> tuple[Plan, _StagePlans]:
        """Features go in right after the embedding. Rows that see each other must all be cached before they attend."""
        if self._for_images is None:
            lowering = self.cache.lowering
            embedding, *others = self.graph.stages[0]
            stages = [lowering.stage(others, self.weights), *self._stages[1:]]
            plan = self._plan(lowering.stage([embedding], self.weights), lowering.hidden)
            self._for_images = plan, self._stage_plans(stages, uncut=is_bidirectional)
        return self._for_images

    @cached_property
    def _layers(self) -> Plan:
        return self._plan(self._layer_steps, self.cache.lowering.hidden)

    def _call(self, plan: Plan, rows: int, *arrays: NDArray[Any]) -> None:
        if self.expert_cache:
            with self.expert_cache.serving():
                plan(rows, *arrays)
        else:
            plan(rows, *arrays)

    def _check(self, chunks: list[ScheduledTokens]) -> None:
        """The kernels would read or write out of bounds."""
        if len({chunk.sequence for chunk in chunks}) < len(chunks):
            raise ValueError("A sequence may be fed once in a step. Join its tokens.")
        for sequence, ids, outputs, *_ in chunks:
            if sequence.pool is not self.cache.pool:
                raise ValueError("This sequence belongs to another model.")
            if ids and not 0 <= min(ids) <= max(ids) < self.graph.vocabulary:
                raise ValueError(f"Token ids must be from 0 to {self.graph.vocabulary - 1}.")
            if len(sequence.ids) + len(ids) > self.graph.context:
                raise ValueError(f"A sequence can hold {self.graph.context} tokens.")
            if not 0 <= outputs <= len(ids):
                raise ValueError(f"{len(ids)} tokens cannot give {outputs} outputs.")


def _joined_draws(chunks: list[ScheduledTokens]) -> Draws:
    parts = [no_draws(each.outputs) if each.draws is None else each.draws for each in chunks]
    return parts[0] if len(parts) == 1 else np.concatenate([no_draws(0), *parts])


def _hand_out(draws: Draws, chunks: list[ScheduledTokens]) -> None:
    first = 0
    for chunk in chunks:
        if chunk.draws is not None and chunk.draws is not draws:
            chunk.draws[...] = draws[first : first + chunk.outputs]
        first += chunk.outputs
