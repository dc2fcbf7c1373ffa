"""Runs the next step in the background, while Python detokenizes and the caller prints or sends the last tokens."""

import threading
import time

from bitmill.engine.batch import ScheduledTokens
from bitmill.engine.decoder import Decoder, PreparedStep
from bitmill.quant.floats import Floats
from bitmill.runtime import pool

_MIN_SECONDS = 400e-6  # Between two steps. Handing a step to a thread, and taking it back, costs about a third of that.
_LEARNING_RATE = 0.2


class Overlap:
    """Times what lies between the steps."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._since: float | None = None

    @property
    def pays(self) -> bool:
        """Without a CPU to spare, Python would take one from a thread that all the others then wait for."""
        return self._seconds >= _MIN_SECONDS and pool.machine().has_spare_cpu(max(pool.decode_threads()))

    def start_clock(self) -> None:
        self._since = time.perf_counter()

    def stop_clock(self) -> None:
        if self._since is not None:
            pause = min(time.perf_counter() - self._since, 4 * _MIN_SECONDS)  # An idle engine must not count for much.
            self._seconds += _LEARNING_RATE * (pause - self._seconds)


class BackgroundStep:
    def __init__(self, decoder: Decoder, chunks: list[ScheduledTokens], threads: int | None) -> None:
        self.threads = threads
        self.seconds = 0.0
        self._decoder = decoder
        self._chunks = chunks
        self._prepared: PreparedStep | None = None
        self._error: BaseException | None = None
        self._is_over = threading.Event()
        self._is_over.set()

    def start(self) -> None:
        """`Thread.start` returns only once the thread has the GIL, and that keeps it until its native call."""
        started = time.perf_counter()
        try:
            self._prepared = self._decoder.prepare(self._chunks)
            self.seconds = time.perf_counter() - started
            executor = pool.executor_of(self.threads) if self.threads else 0
            thread = threading.Thread(target=self._run, args=[self._prepared, executor])
        except Exception as error:
            self._error = error
            return
        self._is_over.clear()
        try:
            thread.start()
        except RuntimeError:  # The system has no more threads.
            thread.run()

    def wait(self) -> None:
        self._is_over.wait()

    def finish(self) -> tuple[Floats, Floats]:
        self.wait()
        if self._error:
            raise self._error
        assert self._prepared
        return self._prepared.finish()

    def _run(self, prepared: PreparedStep, executor: int) -> None:
        started = time.perf_counter()
        try:
            pool.call_on(executor, prepared.run)
        except BaseException as error:
            self._error = error
        self.seconds += time.perf_counter() - started
        self._is_over.set()
