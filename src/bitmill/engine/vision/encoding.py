"""Gives running requests the features of their next crops, a slice of the tower at a time."""

import time
from collections.abc import Generator

from cachetools import LRUCache

from bitmill.engine.running import RunningRequest
from bitmill.quant.floats import Floats

_FEATURE_CACHE_BYTES = 128 << 20  # For a request that is preempted, and for an image in another place of a prompt.
_MAX_IN_FLIGHT = 2  # Each holds a layer's activations for all its patches.
_SECONDS_ALONE = 0.05  # Then the engine looks for new requests.

_Key = tuple[str, bytes]  # A party, and a crop's digest.


class CropEncoder:
    def __init__(self) -> None:
        self._cache: LRUCache[_Key, Floats] = LRUCache(_FEATURE_CACHE_BYTES, lambda features: features.nbytes)
        self._in_flight: dict[_Key, Generator[None, None, Floats]] = {}  # The next to run first.
        self._credit = 0.0  # In seconds.

    def run(self, waiting: list[RunningRequest], model_seconds: float | None) -> None:
        """Works for as long as the language model's step has taken, if it had one. `waiting` is in a fair order."""
        self._credit = _SECONDS_ALONE if model_seconds is None else min(self._credit, 0) + model_seconds
        while (wanted := self._wanted(waiting)) and self._credit > 0:
            started = time.perf_counter()
            self._run_slice(wanted)
            self._credit -= time.perf_counter() - started

    def drop_unwanted(self, waiting: list[RunningRequest]) -> None:
        self._wanted(waiting)

    def clear(self) -> None:
        self._cache.clear()

    def _wanted(self, waiting: list[RunningRequest]) -> dict[_Key, list[RunningRequest]]:
        """Hands out what is cached, and stops work that nobody waits for."""
        wanted: dict[_Key, list[RunningRequest]] = {}
        for running in waiting:
            for placed in running.missing_crops:
                if (key := (running.group.party, placed.crop.digest)) not in self._cache:
                    wanted.setdefault(key, []).append(running)
                    break
                running.features[placed] = self._cache[key]
        self._in_flight = {key: work for key, work in self._in_flight.items() if key in wanted}
        return wanted

    def _run_slice(self, wanted: dict[_Key, list[RunningRequest]]) -> None:
        new = [key for key in wanted if key not in self._in_flight][: _MAX_IN_FLIGHT - len(self._in_flight)]
        key = next(iter(new or self._in_flight))
        first = wanted[key][0]
        assert first.request.images
        work = self._in_flight.pop(key, None) or first.request.images.runner.encode(first.missing_crops[0].crop.pixels)
        try:
            next(work)
            self._in_flight[key] = work
        except StopIteration as done:
            if done.value.nbytes <= _FEATURE_CACHE_BYTES:
                self._cache[key] = done.value
            for running in wanted[key]:
                running.features[running.missing_crops[0]] = done.value
        except Exception as error:
            for running in wanted[key]:
                running.request.fail(error)
