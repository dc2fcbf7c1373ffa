"""The chat page: its static files, and the Markdown that it has the server turn into HTML."""

from pathlib import Path
from typing import Annotated

from markdown_it import MarkdownIt
from msgspec import Meta, Struct
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from bitmill.server.apis.handler import ApiHandler
from bitmill.server.claim import Claim
from bitmill.server.errors import Json

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_FILES = {file.name: file for file in Path(__file__).parent.iterdir() if file.suffix in _TYPES}
# Even if some markup got through, it could run no script and reach no other address.
_POLICY = "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
_HEADERS = {"Content-Security-Policy": _POLICY, "Referrer-Policy": "no-referrer", "Cache-Control": "no-cache"}
_MAX_CHARACTERS = 1 << 18


class _Renderer(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return url.lower().startswith(("http://", "https://", "mailto:"))


# A model's HTML stays text, and an image becomes a link, since loading it would tell its host of the chat.
_markdown = _Renderer("js-default", {"breaks": True}).disable("image")


def file(request: Request) -> Response:
    if not (path := _FILES.get(request.path_params.get("file", "index.html"))):
        raise HTTPException(404)
    return Response(path.read_bytes(), headers=_HEADERS, media_type=_TYPES[path.suffix])


class _Text(Struct):
    text: Annotated[str, Meta(max_length=_MAX_CHARACTERS)]


class Markdown(ApiHandler):
    request_type = _Text

    def __init__(self, fields: Json, claim: Claim, api_key: str) -> None:
        self._html = _markdown.render(self.validate(fields).text)

    def whole(self) -> Json:
        return {"html": self._html}
