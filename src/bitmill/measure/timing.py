"""Times contenders in turn, so that a machine whose speed drifts treats them alike."""

import statistics
import time
from collections.abc import Callable, Mapping

_SAMPLE_SECONDS = 0.015


def interleave(contenders: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """The median seconds that each takes."""
    repeats = {}
    for name, run in contenders.items():
        run()
        repeats[name] = round(_SAMPLE_SECONDS / _seconds(run, 1))
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            wait_for_quiet()
            if repeats[name]:  # A warm-up, because waking threads would be much of so short a call.
                _seconds(run, repeats[name])
            samples[name].append(_seconds(run, max(repeats[name], 1)))
    return {name: statistics.median(times) for name, times in samples.items()}


def wait_for_quiet() -> None:
    """The last contender's threads spin for a while, and would take cores from the next."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.005)
        if time.process_time() - before < 0.001:
            return


def _seconds(run: Callable[[], object], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    return (time.perf_counter() - start) / repeats
