"""Logs every request, with its status and its time, and none of its text."""

import time
from dataclasses import dataclass
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from bitmill.server.errors import log

HUNG_UP = 499
OUTCOME = "bitmill.outcome"  # In a request's scope.


@dataclass
class Outcome:
    status: int = HUNG_UP
    note: str = ""  # For the operator, such as the flag that would admit the request.


@dataclass(eq=False)
class Logged:
    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        outcome = scope[OUTCOME] = Outcome()
        started = time.monotonic()

        async def watched(message: Message) -> None:
            outcome.status = message.get("status", outcome.status)
            await send(message)

        try:
            await self.app(scope, receive, watched)
        finally:
            request = f"{scope['method']:.20} {quote(scope['path'][:200], '/:', errors='replace')}"
            note = f". {ascii(outcome.note)[1:-1]}" if outcome.note else ""
            log.info("%s %d in %.2f s%s", request, outcome.status, time.monotonic() - started, note)
