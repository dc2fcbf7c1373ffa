"""What `/metrics` shows."""

from collections.abc import Callable
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from bitmill.engine.engine import EngineStats
from bitmill.engine.request import Request
from bitmill.server.registry import ModelRegistry

_SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)


class Metrics:
    def __init__(self, models: ModelRegistry) -> None:
        self._models = models
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"bitmill_{name}", meaning, labels, registry=registry)

        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(f"bitmill_{name}", meaning, ["model"], registry=registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(f"bitmill_{name}_seconds", meaning, ["model"], registry=registry, buckets=_SECONDS)

        self.responses = counter("responses", "By status, which is 499 if the client hung up.", "endpoint", "status")
        self._prompt = counter("prompt_tokens", "Tokens of prompts, cached ones included.", "model")
        self._cached = counter("cached_tokens", "Tokens of prompts that were found in the prefix cache.", "model")
        self._generated = counter("generated_tokens", "Tokens of answers.", "model")
        self._drafted = counter("drafted_tokens", "Draft tokens that speculative decoding verified.", "model")
        self._accepted = counter("accepted_tokens", "Draft tokens that proved right.", "model")
        self._first_token = histogram("first_token", "From arrival to the first token.")
        self._answer = histogram("answer", "From arrival to the last token.")
        self._gauges = (
            gauge("requests_running", "Answers that are being computed."),
            gauge("requests_waiting", "Answers that wait to start, or for memory."),
            gauge("kv_bytes", "KV memory in use, the prefix cache included."),
        )
        loaded = Gauge("bitmill_models_loaded", "Models that are in memory.", registry=registry)
        loaded.set_function(lambda: len(models.loaded))
        for slot in models.loaded:
            if slot.description.writes:
                self.follow(slot.name)

    def follow(self, model: str) -> None:
        _follow(partial(self._models.stats, model), *(each.labels(model) for each in self._gauges))

    def count(self, model: str, request: Request) -> None:
        self._prompt.labels(model).inc(request.prompt_length)
        self._cached.labels(model).inc(request.cached_tokens)
        self._generated.labels(model).inc(request.answer_length)
        self._drafted.labels(model).inc(request.drafted_tokens)
        self._accepted.labels(model).inc(request.accepted_tokens)
        if request.answer_length:
            self._first_token.labels(model).observe(request.first_token_time - request.started)
            self._answer.labels(model).observe(request.last_token_time - request.started)


def _follow(stats: Callable[[], EngineStats], running: Gauge, waiting: Gauge, memory: Gauge) -> None:
    running.set_function(lambda: stats().running)
    waiting.set_function(lambda: stats().waiting)
    memory.set_function(lambda: stats().kv_bytes)
