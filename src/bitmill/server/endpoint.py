"""One HTTP request, from its body to its last byte: whatever happens, it ends, is counted, and frees what it held."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import StreamingResponse
from starlette.types import Message, Receive, Scope, Send

from bitmill.server import limits
from bitmill.server.access_log import HUNG_UP, OUTCOME, Outcome
from bitmill.server.errors import ApiError
from bitmill.server.guard import API_KEY
from bitmill.server.intake import Body, Intake

_PART_BYTES = 1 << 18


class Reply:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.scope = scope
        self.api_key: str = scope.get(API_KEY, "")
        self.status = 0  # Until it has begun.
        self._receive = receive
        self._send = send

    async def send(self, message: Message) -> None:
        self.status = message.get("status", self.status)
        try:
            async with asyncio.timeout(limits.PATIENCE_SECONDS):
                await self._send(message)
        except OSError:  # A timeout is one too.
            raise ClientDisconnect from None

    async def refuse(self, refusal: ApiError) -> None:
        await refusal.response(self.scope)(self.scope, self._receive, self.send)

    async def json(self, content: bytes | bytearray) -> None:
        """Sends JSON in parts, so that a client that reads slowly is told from one that has stalled."""
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(content))]
        await self.send({"type": "http.response.start", "status": 200, "headers": headers})
        for first in range(0, len(content), _PART_BYTES):
            stop = first + _PART_BYTES
            await self.send(
                {"type": "http.response.body", "body": bytes(content[first:stop]), "more_body": stop < len(content)}
            )

    async def events(self, chunks: AsyncIterator[bytes], media_type: str) -> None:
        first = await anext(chunks)

        async def all_chunks() -> AsyncIterator[bytes]:
            chunk = first
            while chunk:
                for start in range(0, len(chunk), _PART_BYTES):
                    yield chunk[start : start + _PART_BYTES]
                chunk = await anext(chunks, b"")

        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        await StreamingResponse(all_chunks(), 200, headers, media_type).stream_response(self.send)


Responder = Callable[[Body, Reply], Coroutine[Any, Any, None]]


class Endpoint:
    """An ASGI application. Its handler is cancelled when the client hangs up."""

    def __init__(self, responder: Responder, intake: Intake, count: Callable[[int], None] | None = None) -> None:
        self._responder = responder
        self._intake = intake
        self._count = count

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply = Reply(scope, receive, send)
        try:
            await self._answer(Request(scope, receive), reply)
        except ClientDisconnect:
            reply.status = scope.get(OUTCOME, Outcome()).status = HUNG_UP
        if self._count:
            self._count(reply.status)

    async def _answer(self, request: Request, reply: Reply) -> None:
        body = Body(self._intake)
        try:
            await body.read(request)
            await _unless(_hang_up(request.receive), self._responder(body, reply))
        except ClientDisconnect:
            raise
        except Exception as error:
            refusal = ApiError.of(error)
            if not reply.status:
                await reply.refuse(refusal)
        finally:
            body.release()


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _unless(hang_up: Awaitable[None], work: Awaitable[None]) -> None:
    tasks = working, _ = asyncio.ensure_future(work), asyncio.ensure_future(hang_up)
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    if working.cancelled():
        raise ClientDisconnect
    working.result()
