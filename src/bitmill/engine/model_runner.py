"""Runs the steps that the scheduler plans for one language model, and gives each request its logits."""

import time
from collections.abc import Iterable, Iterator
from itertools import repeat

from bitmill.engine.kv_cache.manager import KvCacheManager
from bitmill.engine.kv_cache.prompt_cache import PromptCache
from bitmill.engine.limits import MAX_LOGIT_ROWS
from bitmill.engine.loaded_model import LoadedModel
from bitmill.engine.overlap import BackgroundStep, Overlap
from bitmill.engine.request import Request
from bitmill.engine.running import RunningRequest
from bitmill.engine.sampling import tokens_drawn
from bitmill.engine.scheduler import Schedule, Scheduler
from bitmill.engine.thread_tuner import ThreadTuner
from bitmill.engine.vision.encoding import CropEncoder
from bitmill.quant.floats import Floats
from bitmill.runtime import pool


def _prompt_cache_of(model: LoadedModel) -> PromptCache | None:
    gigabytes = model.options.prompt_cache_gb
    return (
        PromptCache(model.key, model.prompt_file_prefix, gigabytes * 1e9, model.decoder.sequence) if gigabytes else None
    )


class ModelRunner:
    def __init__(self, model: LoadedModel) -> None:
        self.model = model
        pools = list(dict.fromkeys(decoder.cache.pool for decoder in model.decoders))
        self.kv_cache = KvCacheManager(pools, model.memory_limit, _prompt_cache_of(model))
        self.scheduler = Scheduler(model, self.kv_cache)
        self.ahead: tuple[Schedule, BackgroundStep] | None = None  # The next step, if it has started.
        self._overlap = Overlap()
        self._tuner = ThreadTuner()
        self._crop_encoder = CropEncoder()
        self._unpublished: list[RunningRequest] = []

    @property
    def has_work(self) -> bool:
        return self.scheduler.has_work

    def add(self, requests: list[Request]) -> None:
        self.scheduler.add(requests)

    def step(self, may_run_ahead: bool = False) -> None:
        """With `may_run_ahead`, the next step may be running when this returns."""
        self._overlap.stop_clock()
        try:
            if not self._finish_ahead():
                started = time.perf_counter()
                self._run(scheduled := self.scheduler.schedule())
                self._encode_crops(time.perf_counter() - started if scheduled else None)
            self._retire()
            if may_run_ahead and self._overlap.pays and self.scheduler.is_only_decoding:
                self._run_ahead(self.scheduler.schedule())
        except BaseException:  # Ctrl-C. What was half computed is computed again.
            self._drop_ahead()
            self.scheduler.preempt_all()
            raise
        finally:
            self._overlap.start_clock()
            self._publish()

    def retire(self) -> None:
        if self.ahead:
            self.step()
        else:
            self._retire()
            self._crop_encoder.drop_unwanted(self.scheduler.waiting_for_crops)

    def empty_prefix_cache(self) -> None:
        self.kv_cache.free(self.kv_cache.used_bytes)
        self._crop_encoder.clear()

    def _encode_crops(self, model_seconds: float | None) -> None:
        self._crop_encoder.run(self.scheduler.waiting_for_crops, model_seconds)

    def _retire(self) -> None:
        self.scheduler.retire()
        self.kv_cache.yield_to_other_programs()

    def _run(self, scheduled: Schedule) -> None:
        decoder = self.model.decoder
        chunks = list(scheduled.values())
        if not chunks:
            return
        rows = sum(len(chunk.ids) for chunk in chunks)
        outputs = sum(chunk.outputs for chunk in chunks)
        is_decode = rows == outputs <= MAX_LOGIT_ROWS
        threads = self._tuner.threads(rows) if is_decode else None
        started = time.perf_counter()
        try:
            if threads:
                hidden, logits = pool.call_on(pool.executor_of(threads), decoder.forward, chunks)
            elif outputs <= MAX_LOGIT_ROWS + len(chunks):
                hidden, logits = decoder.forward(chunks)
            else:
                hidden, logits = decoder.hidden_states(chunks), None
        except Exception as error:
            self._retry_alone(scheduled, error)
            return
        if is_decode:
            self._record(rows, threads, time.perf_counter() - started)
        self._deliver(scheduled, hidden, logits)

    def _run_ahead(self, scheduled: Schedule) -> None:
        if chunks := list(scheduled.values()):
            threads = self._tuner.threads(sum(len(chunk.ids) for chunk in chunks))
            self.ahead = scheduled, BackgroundStep(self.model.decoder, chunks, threads)
            self.ahead[1].start()

    def _finish_ahead(self) -> bool:
        """Returns whether there was a step ahead."""
        if not self.ahead:
            return False
        scheduled, step = self.ahead
        try:
            hidden, logits = step.finish()
        except Exception as error:
            self.ahead = None
            self._retry_alone(scheduled, error)
            return True
        self.ahead = None
        self._record(len(hidden), step.threads, step.seconds)
        self._deliver(scheduled, hidden, logits)
        return True

    def _drop_ahead(self) -> None:
        """Its pages may not go back to the pool while it writes to them."""
        if self.ahead:
            self.ahead[1].wait()
            self.ahead = None

    def _record(self, rows: int, threads: int | None, seconds: float) -> None:
        if threads:
            self._tuner.record(rows, threads, seconds)
        self.scheduler.cost.record(rows, seconds)

    def _deliver(self, scheduled: Schedule, hidden: Floats, logits: Floats | None) -> None:
        self._unpublished += scheduled
        first = 0
        for running, chunk in scheduled.items():
            rows = slice(first, first + chunk.outputs)
            first = rows.stop
            if running.request.is_done:  # It failed while this step ran ahead.
                continue
            own_logits = self._logits_in_parts(hidden[rows]) if logits is None else logits[rows]
            drawn = repeat(None) if logits is None or chunk.draws is None else tokens_drawn(chunk.draws, logits[rows])
            if running.take(hidden[rows], own_logits, drawn):
                self.kv_cache.keep(running.request.extra_keys, running.sequence.fork())

    def _publish(self) -> None:
        while self._unpublished:
            self._unpublished.pop().publish()

    def _logits_in_parts(self, hidden: Floats) -> Iterator[Floats]:
        """Yields a row of logits at a time, for a prompt whose every token is scored."""
        for first in range(0, len(hidden), MAX_LOGIT_ROWS):
            yield from self.model.decoder.logits(hidden[first : first + MAX_LOGIT_ROWS])

    def _retry_alone(self, failed: Iterable[RunningRequest], error: Exception) -> None:
        """Finds the request that was at fault. If memory has run out, the prefix cache gives way first."""
        suspects = list(failed)
        if can_free := isinstance(error, MemoryError) and bool(self.kv_cache.prefix_cache):
            self.empty_prefix_cache()
        for running in suspects:
            if len(suspects) == 1 and not can_free:
                running.request.fail(error)
            else:
                running.start_over(self.scheduler.resumed_sequence(running.request)[0])
                if not running.missing_crops:
                    self._run({running: running.next_chunk(running.uncomputed)})
