"""What each endpoint does, and the queue that they share."""

import asyncio
import contextlib
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from bitmill.engine.model import Model
from bitmill.server import limits
from bitmill.server.apis.encoding import Encoding
from bitmill.server.apis.messages import TokenCount
from bitmill.server.call import Reply
from bitmill.server.driver import Driver, Run
from bitmill.server.errors import Refusal, log
from bitmill.server.fields import Fields
from bitmill.server.job import Exchange
from bitmill.server.metrics import Metrics
from bitmill.server.shelf import Shelf
from bitmill.server.streaming import stream

_READERS = 4  # So that one long prompt or schema holds up no other request.
_MOST_WARNINGS = 100

Read = TypeVar("Read")


class Service:
    def __init__(self, shelf: Shelf) -> None:
        schedulers = {name: model._scheduler for name, model in shelf.all_of(Model).items()}
        self.shelf = shelf
        self.metrics = Metrics(schedulers)
        self._driver = Driver(list(schedulers.values()))
        self._readers = ThreadPoolExecutor(_READERS, "bitmill-reader")
        self._held_places = 0  # By requests that the driver does not know.
        self._unknown_fields: set[str] = set()

    async def answer(self, api: type[Exchange], body: bytes, reply: Reply) -> None:
        exchange = await self._read(api, body)
        self._require_room(len(exchange.requests))
        run = Run(exchange.model._scheduler, exchange.requests, exchange.is_streamed)
        try:
            with self._driver.running(run):
                if exchange.is_streamed:
                    await reply.events(stream(exchange, run))
                    return
                if not run.is_done:
                    await run.news.wait()
                for request in run.requests:
                    request.raise_any_error()
        finally:
            for request in run.requests:
                self.metrics.count(exchange.name, request)
        await reply.json(exchange.whole())

    async def count_tokens(self, body: bytes, reply: Reply) -> None:
        await reply.json((await self._read(TokenCount, body)).whole)

    async def encode(self, api: type[Encoding], body: bytes, reply: Reply) -> None:
        encoding = await self._read(api, body)
        with self._place():
            parts = [await self._driver.between_steps(chore) for chore in encoding.chores()]
        await reply.json(encoding.whole(np.concatenate(parts)))

    async def _read(self, api: Callable[[Fields, Shelf], Read], body: bytes) -> Read:
        def read() -> Read:
            result = api(fields := Fields.parse(body), self.shelf)
            self._warn_of(fields.unread)
            return result

        with self._place():
            return await asyncio.wrap_future(self._readers.submit(read))

    @contextlib.contextmanager
    def _place(self) -> Iterator[None]:
        self._require_room(1)
        self._held_places += 1
        try:
            yield
        finally:
            self._held_places -= 1

    def _require_room(self, places: int) -> None:
        if self._held_places + self._driver.unfinished + places > limits.QUEUE:
            message = f"The queue is full, at {limits.QUEUE} requests. Try again in a moment."
            raise Refusal(429, message, code="rate_limit_exceeded")

    def _warn_of(self, unknown: set[str]) -> None:
        """Clients gain fields every month, so one that we do not know must not stop them."""
        for name in unknown - self._unknown_fields:
            if len(self._unknown_fields) < _MOST_WARNINGS and re.fullmatch(r"\w{1,64}", name, re.ASCII):
                self._unknown_fields.add(name)
                log.warning("Requests have a field %r, which bitmill does not know, and ignores.", name)
