"""An answer as server-sent events. The model never waits for the client: what is not read yet stays in the request."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterator

from bitmill.server.driver import Run
from bitmill.server.errors import Json, Refusal
from bitmill.server.job import Exchange

QUIET_SECONDS = 10  # Then a sign of life goes out, since clients and proxies give up on a silent stream.


async def stream(exchange: Exchange, run: Run) -> AsyncIterator[bytes]:
    """It opens with the first token, so that an error until then still gets its status."""
    await _news(run)
    for request in run.requests:
        request.raise_any_error()
    lines = list(exchange.lines(exchange.opening()))
    given = dict.fromkeys(range(len(run.requests)), 0)
    last_write = time.monotonic()
    while given:
        try:
            lines += exchange.lines(_events(exchange, given))
        except Exception as error:
            lines += exchange.lines(exchange.failure(Refusal.of(error)))
            break
        if not given:
            lines += [*exchange.lines(exchange.closing()), exchange.last_line]
            break
        if lines or time.monotonic() - last_write >= QUIET_SECONDS:
            yield ("".join(lines) or exchange.keep_alive).encode()
            lines = []
            last_write = time.monotonic()
        await _news(run)
    yield "".join(lines).encode()


def _events(exchange: Exchange, given: dict[int, int]) -> Iterator[Json]:
    """`given` counts the pieces that have gone out, for each answer whose end has not."""
    for index, first in list(given.items()):
        request = exchange.requests[index]
        is_done = request.is_done
        for piece in request.pieces[first:]:
            yield from exchange.on_piece(index, piece)
            given[index] += 1
        if is_done:
            request.raise_any_error()
            yield from exchange.on_end(index)
            del given[index]


async def _news(run: Run) -> None:
    if not run.is_done:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(QUIET_SECONDS):
                await run.news.wait()
        run.news.clear()
