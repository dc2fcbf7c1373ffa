"""Who may ask. Any web page can reach a local port, by its address or by a name that the page's owner controls."""

import fnmatch
import hmac
import ipaddress
import re
import shlex
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from bitmill.server.access_log import OUTCOME, Logged
from bitmill.server.errors import ApiError, own_path

API_KEY = "bitmill.api_key"  # In a request's scope: the key that it came with.

# The origins of desktop apps, editors and browsers' extensions. No web page can have these.
_OF_APPS = ("app", "file", "tauri", "vscode-webview", "vscode-file", "chrome-extension", "moz-extension")
_OPEN_PATHS = re.compile(r"/health|/|/page/[\w.]+")  # The chat page must load before it can ask for the key.

ApiKeys = str | list[str] | tuple[str, ...] | None


class Guard:
    def __init__(self, api_key: ApiKeys, allow_hosts: Iterable[str], allow_origins: Iterable[str]) -> None:
        self._keys = list(api_key) if isinstance(api_key, list | tuple) else [] if api_key is None else [api_key]
        are_plain = all(isinstance(key, str) and re.fullmatch(r"[!-~]+", key) for key in self._keys)
        if api_key is not None and not (self._keys and are_plain):
            raise ValueError("Each API key must be one or more ASCII characters, with no spaces.")
        self._hosts = _any_of("allow_hosts", allow_hosts, "localhost", "*.localhost")
        self._origins = _any_of("allow_origins", allow_origins, *(f"{scheme}://*" for scheme in _OF_APPS))

    def around(self, app: ASGIApp) -> ASGIApp:
        """A browser asks whether a page is allowed without sending the key."""
        for_pages = CORSMiddleware(
            _Checked(app, self._without_key),
            allow_origin_regex=self._origins.pattern,
            allow_methods=["GET", "HEAD", "POST"],
            allow_headers=["*"],
            allow_private_network=True,
        )
        return Logged(_Checked(for_pages, self._foreign))

    def _foreign(self, scope: Scope) -> ApiError | None:
        headers = Headers(scope=scope)
        host = headers.get("host", "localhost").lower()
        name = re.sub(r":\d+$", "", host).strip("[]")
        arrived_at = (scope.get("server") or [""])[0]
        if is_loopback(arrived_at) and not (is_loopback(name) or name == "0.0.0.0" or self._hosts.fullmatch(name)):
            return ApiError(403, f"The host {name:.200} is not allowed. {_advice('--allow-host', name)}")
        origin = headers.get("origin")
        if origin is not None and origin.lower().partition("://")[2] != host and not self._origins.fullmatch(origin):
            return ApiError(403, f"The origin {origin:.200} is not allowed. {_advice('--allow-origin', origin)}")
        return None

    def _without_key(self, scope: Scope) -> ApiError | None:
        is_open = _OPEN_PATHS.fullmatch(own_path(scope))
        offers = _offered_keys(Headers(scope=scope))
        right = [key for key in self._keys for offer in offers if hmac.compare_digest(offer.encode(), key.encode())]
        scope[API_KEY] = " ".join(right if self._keys else offers)
        if right or not self._keys or is_open:
            return None
        message = "The API key is wrong or missing. Send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
        return ApiError(401, message, code="invalid_api_key")


@dataclass(eq=False)
class _Checked:
    app: ASGIApp
    check: Callable[[Scope], ApiError | None]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self.check(scope) if scope["type"] == "http" else None
        if error:
            scope[OUTCOME].note = str(error)
        await (error.response(scope) if error else self.app)(scope, receive, send)


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return False


def _advice(flag: str, name: str) -> str:
    return f"To allow it, start with {flag} {shlex.quote(name[:200])}."


def _any_of(name: str, patterns: Iterable[str], *others: str) -> re.Pattern[str]:
    if isinstance(patterns, str):
        raise TypeError(f"{name} must be a list of strings. Put a single one in a list.")
    return re.compile("|".join(fnmatch.translate(each.lower().rstrip("/")) for each in (*patterns, *others)) or "(?!)")


def _offered_keys(headers: Headers) -> list[str]:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return sorted({token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")} - {""})
