"""Takes in requests' bodies, within the limits."""

import asyncio

from starlette.requests import Request

from bitmill.server import limits
from bitmill.server.errors import Refusal


class Intake:
    def __init__(self) -> None:
        self._in_transit = 0

    async def body_of(self, request: Request) -> bytes:
        _require_small(int(request.headers.get("content-length", 0)))
        body = bytearray()
        try:
            async with asyncio.timeout(limits.PATIENCE_SECONDS):
                async for part in request.stream():
                    _require_small(len(body) + len(part))
                    if self._in_transit + len(part) > limits.BYTES_IN_TRANSIT:
                        raise Refusal(429, "Too many large requests are arriving at once. Try again in a moment.")
                    body += part
                    self._in_transit += len(part)
        except TimeoutError:
            raise Refusal(408, f"The body took more than {limits.PATIENCE_SECONDS} seconds to arrive.") from None
        finally:
            self._in_transit -= len(body)
        return bytes(body)


def _require_small(size: int) -> None:
    if size > limits.BODY_BYTES:
        raise Refusal(413, f"The body is over {limits.BODY_BYTES:,} bytes. Shorten it, or send it in several requests.")
