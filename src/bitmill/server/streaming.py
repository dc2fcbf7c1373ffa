"""An answer as server-sent events. The model never waits for the client: what is not read yet stays in the request."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from functools import partial

from bitmill.engine.request import Request
from bitmill.server.apis.handler import GenerationHandler
from bitmill.server.driver import Submission
from bitmill.server.errors import ApiError, Json
from bitmill.server.request_memory import bytes_per_token

_SERIALIZED_IN_PLACE = 1 << 18  # Bytes. That takes about a millisecond.
QUIET_SECONDS = 10  # Then a sign of life goes out, since clients and proxies give up on a silent stream.


async def stream(
    handler: GenerationHandler,
    submission: Submission,
    in_thread: Callable[[Callable[[], list[str]], int], Awaitable[list[str]]],
) -> AsyncIterator[bytes]:
    """The stream opens with the first token or word of progress, so that an error until then still gets its status."""
    await _news(submission)
    for request in handler.requests:
        request.raise_any_error()
    lines = list(handler.lines(handler.first_events()))
    given = dict.fromkeys(range(len(handler.requests)), 0)
    last_write = time.monotonic()
    while given:
        try:
            news: Callable[[], list[str]] = partial(list, handler.lines(_events(handler, given)))
            backlog = sum(_unsent_bytes(handler.requests[index], first) for index, first in given.items())
            lines += handler.lines(handler.progress_events())
            lines += await in_thread(news, backlog) if backlog > _SERIALIZED_IN_PLACE else news()
        except Exception as error:
            lines += handler.lines(handler.failure(ApiError.of(error)))
            break
        if not given:
            lines += [*handler.lines(handler.last_events()), handler.last_line]
            break
        if lines or time.monotonic() - last_write >= QUIET_SECONDS:
            yield ("".join(lines) or handler.keep_alive).encode()
            lines = []
            last_write = time.monotonic()
        await _news(submission)
    yield "".join(lines).encode()


def _unsent_bytes(request: Request, sent: int) -> int:
    return (len(request.outputs) - sent + (0 if sent else len(request.prompt_logprobs))) * bytes_per_token(request)


def _events(handler: GenerationHandler, given: dict[int, int]) -> Iterator[Json]:
    """`given` counts the pieces that have gone out, for each answer whose end has not."""
    for index, first in list(given.items()):
        request = handler.requests[index]
        is_done = request.is_done
        for output in request.outputs[first:]:
            yield from handler.on_output(index, output)
            given[index] += 1
        if is_done:
            request.raise_any_error()
            yield from handler.on_end(index)
            del given[index]


async def _news(submission: Submission) -> None:
    if not submission.is_done:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(QUIET_SECONDS):
                await submission.news.wait()
        submission.news.clear()
