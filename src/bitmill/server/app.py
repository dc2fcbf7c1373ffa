"""The routes."""

import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import prometheus_client
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from bitmill.base.options import from_keywords, with_keywords_of
from bitmill.engine.load_options import LoadOptions
from bitmill.server import page
from bitmill.server.apis import llama_cpp, ollama, ollama_library
from bitmill.server.apis.chat import ChatCompletions
from bitmill.server.apis.completions import Completions
from bitmill.server.apis.messages import AnthropicMessages, TokenCount
from bitmill.server.apis.pooling import Embeddings, Rerank
from bitmill.server.apis.responses import Responses
from bitmill.server.endpoint import Endpoint, Responder
from bitmill.server.errors import ApiError, Json, json_response
from bitmill.server.guard import ApiKeys, Guard
from bitmill.server.intake import Intake
from bitmill.server.registry import ModelRegistry
from bitmill.server.residency import Slot
from bitmill.server.service import Service


@with_keywords_of(LoadOptions)
def create_app(
    *names: str | os.PathLike[str],
    api_key: ApiKeys = None,
    allow_hosts: Iterable[str] = (),
    allow_origins: Iterable[str] = (),
    aliases: Mapping[str, str] | None = None,
    keep_alive: float | None = None,
    allow_pull: bool = False,
    **options: Any,
) -> ASGIApp:
    """Gives an ASGI application that serves these language models and encoders, or with no names all that are on disk.

    `api_key`, one or a list, guards all but `/health` and the chat page's files. `allow_hosts` are further names that
    a request to loopback may have in its Host header, and `allow_origins` the web pages that may ask. Both may hold
    `*`. `aliases` maps further names to models. An idle model is unloaded after `keep_alive` seconds. `allow_pull`
    lets clients download models. `options` are as in `bitmill.load`.
    """
    guard = Guard(api_key, allow_hosts, allow_origins)
    load_options = from_keywords(LoadOptions, options, "option")
    check_pulls(names, allow_pull)
    registry = ModelRegistry.load(names, load_options, aliases=aliases, keep_alive=keep_alive)
    return guard.around(routed(Service(registry), allow_pull))


def check_pulls(names: Sequence[object], allow_pull: bool) -> None:
    if names and allow_pull:
        raise ValueError("A server that is given models serves those alone. To allow pulls, name none.")


def routed(service: Service, allow_pull: bool = False) -> Starlette:
    registry = service.registry
    intake = Intake()
    handlers: dict[str, Responder] = {
        "/v1/chat/completions": partial(service.answer, ChatCompletions),
        "/v1/completions": partial(service.answer, Completions),
        "/v1/responses": partial(service.answer, Responses),
        "/v1/messages": partial(service.answer, AnthropicMessages),
        "/v1/messages/count_tokens": partial(service.look_up, TokenCount),
        "/v1/embeddings": partial(service.encode, Embeddings),
        **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank", "/v1/reranking"), partial(service.encode, Rerank)),
        "/infill": partial(service.answer, llama_cpp.Infill),
        "/tokenize": partial(service.look_up, llama_cpp.Tokenize),
        "/detokenize": partial(service.look_up, llama_cpp.Detokenize),
        "/api/chat": partial(service.answer, ollama.OllamaChat),
        "/api/generate": partial(service.answer, ollama.OllamaGenerate),
        "/api/embed": partial(service.encode, ollama.OllamaEmbed),
        "/api/embeddings": partial(service.encode, ollama.OllamaEmbedding),
        "/api/show": partial(service.look_up, ollama_library.Show),
        "/api/pull": ollama_library.Pulls(registry, allow_pull).answer,
        "/markdown": partial(service.look_up, page.Markdown),
    }

    def posted(path: str) -> Route:
        endpoint = Endpoint(handlers[path], intake, lambda status: service.metrics.responses.labels(path, status).inc())
        return Route(path, endpoint, methods=["POST"])

    # Starlette gives these a thread, since they may read the disk.
    def models(_: Request) -> Response:
        cards = [_card_of(*each) for each in registry.all().items()]
        ends = {"first_id": cards[0]["id"] if cards else None, "last_id": cards[-1]["id"] if cards else None}
        return json_response({"object": "list", "data": cards, "has_more": False} | ends)

    def model(request: Request) -> Response:
        slot = registry.find(request.path_params["name"], need="run")
        return json_response(_card_of(slot.name, slot))

    async def health(_: Request) -> Response:
        return json_response({"status": "ok"})

    async def metrics(_: Request) -> Response:
        text = prometheus_client.generate_latest(service.metrics.registry)
        return Response(text, media_type="text/plain; version=0.0.4")

    async def refused(request: Request, error: Exception) -> Response:
        return ApiError.of(error).response(request.scope)

    pages: dict[str, Callable[[Request], Any]] = {
        "/v1/models": models,
        "/v1/models/{name:path}": model,
        "/health": health,
        "/metrics": metrics,
        "/api/version": lambda _: json_response({"version": ollama_library.VERSION}),
        "/api/tags": lambda _: json_response(ollama_library.tags(registry)),
        "/api/ps": lambda _: json_response(ollama_library.ps(registry)),
        **dict.fromkeys(("/", "/page/{file}"), page.file),
    }
    routes = [*map(posted, handlers), *(Route(*each) for each in pages.items())]
    return Starlette(routes=routes, exception_handlers=dict.fromkeys((HTTPException, ApiError, ValueError), refused))


def _card_of(name: str, slot: Slot) -> Json:
    """Returns a model's description, with the fields of both OpenAI and Anthropic."""
    created = int(slot.description.modified)
    created_at = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(created))
    for_openai = {"id": name, "object": "model", "created": created, "owned_by": "bitmill"}
    for_anthropic = {"type": "model", "display_name": name, "created_at": created_at, "lifecycle": "active"}
    return for_openai | for_anthropic | {"max_input_tokens": (slot.model or slot.description).context}
