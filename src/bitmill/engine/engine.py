"""The engine owns the loaded models and their memory. Every way in adds requests to it, steps it and aborts them."""

import os
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterable
from typing import Any, NamedTuple

from bitmill.base.memory import usable_memory
from bitmill.base.progress import Progress, silently
from bitmill.engine.load_options import LoadOptions
from bitmill.engine.loaded_encoder import LoadedEncoder
from bitmill.engine.loaded_model import LoadedModel
from bitmill.engine.loading import Loader
from bitmill.engine.model_runner import ModelRunner
from bitmill.engine.pooling import PoolingRunner
from bitmill.engine.request import EngineRequest, Request, TokenOutput
from bitmill.runtime import plan

AnyModel = LoadedModel | LoadedEncoder

_KV_SHARE = 0.25  # Of the memory that all the weights leave.


class EngineStats(NamedTuple):
    running: int
    waiting: int
    kv_bytes: int


class Engine:
    """An engine has no thread.

    Whoever waits for a request runs the steps, for all requests, unless another thread does.
    """

    def __init__(self) -> None:
        self._runners: dict[AnyModel, ModelRunner | PoolingRunner] = {}
        self._seconds: dict[ModelRunner | PoolingRunner, float] = {}  # That each has had.
        self._kv_memory: int | None = None
        self._idle = threading.Condition()
        self._is_busy = False
        _engines.add(self)

    # Models

    def load(self, name: str | os.PathLike[str], options: LoadOptions, progress: Progress = silently) -> LoadedModel:
        """Loads a language model. One that does not fit beside the others is refused before any work."""
        self.add_model(model := Loader(name, options, progress, self.weight_bytes).language_model())
        return model

    def load_encoder(
        self, name: str | os.PathLike[str], options: LoadOptions, progress: Progress = silently
    ) -> LoadedEncoder:
        self.add_model(encoder := Loader(name, options, progress, self.weight_bytes).encoder())
        return encoder

    def add_model(self, model: AnyModel) -> None:
        """Takes on a model that is in memory, and shares the KV budget out again."""
        runner = ModelRunner(model) if isinstance(model, LoadedModel) else PoolingRunner()
        self._seconds = self._seconds | {runner: 0}
        self._runners = self._runners | {model: runner}
        self._share_kv_memory()

    def remove_model(self, model: AnyModel) -> None:
        """Lets go of a model that has no requests left."""
        runner = self._runners[model]
        self._exclusively(runner.retire)
        self._runners = {key: each for key, each in self._runners.items() if each is not runner}
        self._seconds = {each: seconds for each, seconds in self._seconds.items() if each is not runner}
        self._share_kv_memory()
        plan.free_spare_scratch()

    def set_kv_memory(self, nbytes: int) -> None:
        """States what all the models' KV caches may take. Their prefix caches give way at once."""
        self._kv_memory = nbytes
        self._share_kv_memory()
        for runner in self._model_runners:
            self._exclusively(runner.kv_cache.shrink_to_budget)

    @property
    def weight_bytes(self) -> int:
        return sum(model.nbytes for model in self._runners)

    @property
    def kv_bytes(self) -> int:
        return sum(runner.kv_cache.used_bytes for runner in self._model_runners)

    def stats(self, model: LoadedModel) -> EngineStats:
        runner = self._runners.get(model)
        if not isinstance(runner, ModelRunner):  # It has just been removed.
            return EngineStats(0, 0, 0)
        return EngineStats(*runner.scheduler.counts, runner.kv_cache.used_bytes)

    def free_memory(self) -> None:
        """Empties the prefix caches, after an allocation has failed."""
        for runner in self._model_runners:
            self._exclusively(runner.empty_prefix_cache)

    # Requests

    def add_requests(self, model: AnyModel, requests: Iterable[EngineRequest]) -> None:
        """Queues one caller's requests. They have one share of each step between them."""
        unfinished: list[Any] = [request for request in requests if not request.is_done]
        if unfinished:
            self._runners[model].add(unfinished)

    def step(self) -> None:
        """Runs one step of one model. The models that have work get equal time."""
        self._exclusively(self._step)

    def abort(self, *requests: EngineRequest) -> None:
        """Ends requests now, or else with the step that is running. The garbage collector may call this."""
        for request in requests:
            request.is_aborted = not request.is_done
        if any(request.is_aborted for request in requests):
            self._exclusively(self._retire, unless=lambda: self._is_busy)

    @property
    def has_work(self) -> bool:
        return any(runner.has_work for runner in self._runners.values())

    # Loops over those three

    def run_until(self, is_ready: Callable[[], bool]) -> None:
        while not is_ready():
            self._exclusively(self._step, unless=is_ready)

    def wait_for(self, request: EngineRequest) -> None:
        self.run_until(lambda: request.is_done)

    def run(self, model: LoadedModel, requests: list[Request]) -> list[Request]:
        """Finishes the requests together. The first error is raised, and aborts the rest."""
        try:
            self.add_requests(model, requests)
            for request in requests:
                self.wait_for(request)
                request.raise_any_error()
        finally:
            self.abort(*requests)
        return requests

    def stream(
        self, model: LoadedModel, request: Request, progress: Progress = silently
    ) -> Generator[TokenOutput, None, None]:
        """Yields what each token adds. Closing the generator aborts the request."""
        given = 0

        def has_news() -> bool:
            if not request.outputs:
                progress("Reading the prompt", request.computed_tokens, request.prompt_length)
            return request.is_done or given < len(request.outputs)

        try:
            self.add_requests(model, [request])
            while True:
                self.run_until(has_news)
                if given == len(request.outputs):
                    break
                yield request.outputs[given]
                given += 1
            request.raise_any_error()
            request.raise_if_cut()
        finally:
            self.abort(request)

    def reset_after_fork(self) -> None:
        """Drops any step that was running in a thread which this process lacks, with all requests."""
        self._idle = threading.Condition()
        if self._is_busy or any(runner.ahead for runner in self._model_runners):
            self._is_busy = False
            for model in self._runners:
                self.add_model(model)

    @property
    def _model_runners(self) -> list[ModelRunner]:
        return [runner for runner in self._runners.values() if isinstance(runner, ModelRunner)]

    def _share_kv_memory(self) -> None:
        runners = self._model_runners
        total = (usable_memory() - self.weight_bytes) * _KV_SHARE if self._kv_memory is None else self._kv_memory
        for each in runners:
            share = total / len(runners)
            own = each.model.options.kv_gb
            if limit := each.model.memory_limit:
                share = limit.kv_budget if limit.expert_cache else min(share, limit.kv_budget)
            each.kv_cache.budget = int(share if own is None else own * 1e9)

    def _step(self) -> None:
        seconds = self._seconds
        busy = [runner for runner in self._runners.values() if runner.has_work]
        if not busy:
            return
        runner = min(busy, key=seconds.__getitem__)
        for each in seconds:  # An idle model saves up no time.
            seconds[each] = max(seconds[each], seconds[runner])
        started = time.perf_counter()
        if isinstance(runner, ModelRunner):
            runner.step(may_run_ahead=len(busy) == 1)
        else:
            runner.step()
        seconds[runner] += time.perf_counter() - started

    def _retire(self) -> None:
        for runner in self._runners.values():
            runner.retire()

    def _exclusively(self, work: Callable[[], None], unless: Callable[[], bool] = lambda: False) -> None:
        is_mine = False
        try:
            with self._idle:
                self._idle.wait_for(lambda: unless() or not self._is_busy)
                if not unless():
                    is_mine = self._is_busy = True
            if is_mine:
                work()
        finally:
            if is_mine:
                with self._idle:
                    self._is_busy = False
                    self._idle.notify_all()


_engines: weakref.WeakSet[Engine] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: list(map(Engine.reset_after_fork, _engines)))
