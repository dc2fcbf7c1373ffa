"""What each endpoint does, and the queue that they share."""

import asyncio
import contextlib
import re
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import TypeVar

from bitmill.engine.pooling import PoolingBatch
from bitmill.server import limits
from bitmill.server.apis.handler import ApiHandler, GenerationHandler
from bitmill.server.apis.ollama_input import seconds_of
from bitmill.server.apis.pooling import PoolingHandler
from bitmill.server.claim import Claim
from bitmill.server.driver import Submission
from bitmill.server.endpoint import Reply
from bitmill.server.errors import ApiError, log, serialized
from bitmill.server.intake import Body
from bitmill.server.metrics import Metrics
from bitmill.server.registry import ModelRegistry
from bitmill.server.request_memory import Lease, RequestMemory, grammar_bytes, parsed_bytes
from bitmill.server.residency import NotLoaded
from bitmill.server.streaming import stream
from bitmill.server.validation import parse
from bitmill.server.workers import Workers

_MAX_WARNINGS = 100

AnyHandler = TypeVar("AnyHandler", bound=ApiHandler)


class Service:
    def __init__(self, registry: ModelRegistry) -> None:
        self.registry = registry
        self.metrics = Metrics(registry)
        self._memory = RequestMemory()
        self._driver = registry.residency.driver
        self._driver.on_tick.append(self._memory.enforce)
        self._workers = Workers()
        self._places: Counter[str | None] = Counter()  # Requests by API key, and under None all further answers.
        self._unknown_fields: set[str] = set()

    async def answer(self, api: type[GenerationHandler], body: Body, reply: Reply) -> None:
        with self._admitted(reply) as lease, Claim(self.registry) as claim:
            handler = await self._read(api, body, reply, lease, claim, partial(_hold, lease))
            if handler.requests:
                with self._taking(None, len(handler.requests) - 1):
                    await self._generate(handler, reply)
            if not handler.is_streamed:
                await self._send(handler, reply, lease)

    async def look_up(self, api: type[ApiHandler], body: Body, reply: Reply) -> None:
        """Answers what needs no step of a model."""
        with self._admitted(reply) as lease, Claim(self.registry) as claim:
            await self._send(await self._read(api, body, reply, lease, claim), reply, lease)

    async def encode(self, api: type[PoolingHandler], body: Body, reply: Reply) -> None:
        with self._admitted(reply) as lease, Claim(self.registry) as claim:
            size = len(body.content)
            handler = await self._read(api, body, reply, lease, claim)
            lease.resize(handler.nbytes + 8 * size)
            batches = handler.request.batches()
            while windows := await self._workers.run(lambda: next(batches, []), reply.api_key, size):
                batch = PoolingBatch(handler.request, windows)
                with self._driver.running(Submission(handler.model, [batch])) as submission:
                    await submission.finish()
                handler.request.add(windows, batch.vectors)
            await self._send(handler, reply, lease)

    async def _generate(self, handler: GenerationHandler, reply: Reply) -> None:
        def in_thread(work: Callable[[], list[str]], nbytes: int) -> Awaitable[list[str]]:
            return self._workers.run(work, reply.api_key, nbytes)

        submission = Submission(handler.model, handler.requests, handler.is_streamed, handler.tells_progress)
        self.metrics.follow(handler.name)
        try:
            with self._driver.running(submission):
                if handler.is_streamed:
                    await reply.events(stream(handler, submission, in_thread), handler.media_type)
                else:
                    await submission.finish()
        finally:
            for request in handler.requests:
                self.metrics.count(handler.name, request)

    async def _read(
        self,
        api: type[AnyHandler],
        body: Body,
        reply: Reply,
        lease: Lease,
        claim: Claim,
        then: Callable[[AnyHandler], None] | None = None,
    ) -> AnyHandler:
        """Parses and validates a body, and makes its requests, all in a worker thread.

        While its model loads, a request holds no thread. It is then read again.
        """

        def read() -> AnyHandler:
            lease.resize(parsed_bytes(body.content))
            fields = parse(body.content)
            claim.keep_alive = seconds_of(fields.get("keep_alive"))
            handler = api(fields, claim, reply.api_key)
            self._warn_of(api.unknown_fields(fields))
            if then:
                then(handler)
            return handler

        try:
            while True:
                try:
                    return await self._workers.run(read, reply.api_key, len(body.content))
                except NotLoaded as missing:
                    await asyncio.wrap_future(missing.loaded)
                    claim.seconds_loading = time.perf_counter() - claim.started
        finally:
            body.release()

    async def _send(self, handler: ApiHandler, reply: Reply, lease: Lease) -> None:
        await reply.json(await self._workers.run(lambda: serialized(handler.whole()), reply.api_key, lease.nbytes // 8))

    @contextlib.contextmanager
    def _admitted(self, reply: Reply) -> Iterator[Lease]:
        try:
            with self._taking(reply.api_key, 1), self._memory.lease() as lease:
                yield lease
        except MemoryError:
            self._driver.call(self.registry.engine.free_memory)
            raise

    @contextlib.contextmanager
    def _taking(self, owner: str | None, places: int) -> Iterator[None]:
        if self._places[owner] + places > limits.QUEUE:
            message = f"The queue is full, at {limits.QUEUE} {'answers' if owner is None else 'requests'}."
            raise ApiError(429, f"{message} Try again in a moment.", code="rate_limit_exceeded")
        self._places += {owner: places}
        try:
            yield
        finally:
            self._places -= {owner: places}

    def _warn_of(self, unknown: set[str]) -> None:
        """Clients gain fields every month, so one that we do not know must not stop them."""
        for name in unknown - self._unknown_fields:
            if len(self._unknown_fields) < _MAX_WARNINGS and re.fullmatch(r"\w{1,64}", name, re.ASCII):
                self._unknown_fields.add(name)
                log.warning("Requests have a field %r, which bitmill does not know, and ignores.", name)


def _hold(lease: Lease, handler: GenerationHandler) -> None:
    """Counts what a request keeps once its body is let go."""
    if not handler.requests:
        return
    prompt_bytes = 12 * sum(request.prompt_length for request in handler.requests)
    kept_bytes = parsed_bytes(ascii(handler.kept).encode()) + grammar_bytes(handler.requests)
    kept_bytes += sum(images.nbytes for images in {request.images for request in handler.requests} if images)
    lease.resize(kept_bytes + prompt_bytes)
    lease.resize(kept_bytes)  # From here on, the prompts count with the results.
    lease.requests = handler.requests
