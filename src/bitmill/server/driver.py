"""One thread steps the engine, so that all models share the one pool and never fight over the cores."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from bitmill.engine.engine import AnyModel, Engine
from bitmill.engine.request import EngineRequest, Request
from bitmill.server.errors import ApiError

# Each write to a client takes a core from the model for a moment. The eye sees 20 a second as a steady flow.
_TICK_SECONDS = 0.05


class Submission:
    """The requests of one client, and its signal that there is news of them."""

    def __init__(
        self,
        model: AnyModel,
        requests: Sequence[EngineRequest],
        is_streamed: bool = False,
        tells_progress: bool = False,
    ) -> None:
        self.model = model
        self.requests = requests
        self.news = asyncio.Event()
        self.loop = asyncio.get_running_loop()
        self._streamed = [each for each in requests if is_streamed and isinstance(each, Request)]
        self._outputs_told = 0
        self._tells_progress = tells_progress

    @property
    def is_done(self) -> bool:
        return all(each.is_done for each in self.requests) or any(each.error for each in self.requests)

    def has_news(self, is_tick: bool) -> bool:
        """Returns whether its stream should be woken. Only the first token does not wait for a tick."""
        if self._outputs_told and not is_tick:
            return False
        before, self._outputs_told = self._outputs_told, sum(len(request.outputs) for request in self._streamed)
        return self._outputs_told > before or (self._tells_progress and is_tick and not self._outputs_told)

    async def finish(self) -> None:
        """Waits for the end of one that is not streamed, and raises any error."""
        if not self.is_done:
            await self.news.wait()
        for request in self.requests:
            request.raise_any_error()


class Driver:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.on_tick: list[Callable[[], None]] = []
        self._thread = ThreadPoolExecutor(1, "bitmill-driver")
        self._submissions: set[Submission] = set()  # Those that are not done.
        self._is_queued = False

    def call(self, work: Callable[[], None]) -> None:
        """Runs work between two steps."""

        def logged() -> None:
            try:
                work()
            except Exception as error:
                ApiError.of(error)

        with contextlib.suppress(RuntimeError):  # Python is exiting.
            self._thread.submit(logged)

    @contextlib.contextmanager
    def running(self, submission: Submission) -> Iterator[Submission]:
        """Has the engine run a submission. Whatever is unfinished on leaving is aborted."""
        try:
            self._submissions.add(submission)
            self._engine.add_requests(submission.model, submission.requests)
            self._queue()
            yield submission
        finally:
            self._engine.abort(*submission.requests)
            self._submissions.discard(submission)

    def _queue(self) -> None:
        if not self._is_queued:
            self._is_queued = True
            self._thread.submit(self._step_until_tick)

    def _step_until_tick(self) -> None:
        self._is_queued = False
        tick = time.monotonic() + _TICK_SECONDS
        while self._engine.has_work:
            self._step()
            if is_tick := time.monotonic() > tick:
                for callback in self.on_tick:
                    callback()
            self._wake_clients(is_tick)
            if is_tick:
                self._queue()
                return

    def _step(self) -> None:
        try:
            self._engine.step()
        except Exception as error:  # No one request was at fault, and none may be left waiting.
            for submission in self._submissions.copy():
                for request in submission.requests:
                    request.fail(error)

    def _wake_clients(self, is_tick: bool) -> None:
        due = defaultdict(list)
        for submission in self._submissions.copy():
            if is_done := submission.is_done:
                self._submissions.discard(submission)
            if is_done or submission.has_news(is_tick):
                due[submission.loop].append(submission)
        for loop, submissions in due.items():
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(_wake, submissions)


def _wake(submissions: list[Submission]) -> None:
    for submission in submissions:
        submission.news.set()
