"""Errors, in the shape of the API that was asked."""

import json
import logging
import traceback
from itertools import islice
from typing import Any

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Scope

from bitmill.base import cancellation
from bitmill.text.limits import PromptTooLong

Json = dict[str, Any]

log = logging.getLogger("bitmill.server")

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_OPENAI_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}


class ApiError(Exception):
    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    @staticmethod
    def of(error: Exception) -> "ApiError":
        match error:
            case ApiError():
                return error
            case HTTPException():
                return ApiError(error.status_code, f"{error.detail}. The manual's page on serving lists the endpoints.")
            case PromptTooLong():  # Agents look for these words and this code, and then shorten their chat.
                return ApiError(400, f"The prompt is too long. {error}", code="context_length_exceeded")
            case ValueError() | TypeError():
                return ApiError(400, str(error))
            case MemoryError():
                return ApiError(503, "The server ran out of memory. Try again, or start it with a smaller --kv-gb.")
        # Its message could quote a prompt.
        log.error("%s in:\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
        return ApiError(500, f"The server failed with {type(error).__name__}. Its log says where.")

    def for_openai(self) -> Json:
        kind = _OPENAI_TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def for_anthropic(self) -> Json:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(self)}}

    def for_ollama(self) -> Json:
        return {"error": str(self)}

    def shaped(self, scope: Scope) -> Json:
        if own_path(scope).startswith("/api/"):
            return self.for_ollama()
        return self.for_anthropic() if speaks_anthropic(scope) else self.for_openai()

    def response(self, scope: Scope) -> Response:
        return json_response(self.shaped(scope), self.status)


def own_path(scope: Scope) -> str:
    """The path within this application, which may be mounted in another."""
    return str(scope["path"]).removeprefix(scope.get("root_path", ""))


def speaks_anthropic(scope: Scope) -> bool:
    return "/v1/messages" in scope["path"] or "anthropic-version" in Headers(scope=scope)


def json_response(content: Json, status: int = 200) -> Response:
    """Encodes JSON in ASCII, since a client's text may hold half a surrogate pair."""
    return Response(json.dumps(content), status, _HEADERS.get(status), "application/json")


def serialized(content: Json) -> bytearray:
    """Encodes in small parts, between which other threads run, and the work can be cancelled."""
    parts = json.JSONEncoder().iterencode(content)
    encoded = bytearray()
    while text := "".join(islice(parts, 1024)):
        cancellation.check()
        encoded += text.encode()
    return encoded
