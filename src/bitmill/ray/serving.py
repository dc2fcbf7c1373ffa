"""Replicas of the server behind one gateway. Any replica gives the same answer, so a lost request is sent again."""

import asyncio
import hashlib
import json
import os
from collections.abc import AsyncIterator, Iterable
from typing import Any

from ray import exceptions, serve
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Scope

from bitmill.base import checks
from bitmill.engine.limits import MAX_NUM_SEQS
from bitmill.engine.load_options import LoadOptions
from bitmill.ray.workers import worker_options
from bitmill.runtime.pool import set_num_threads
from bitmill.server import limits
from bitmill.server.app import routed
from bitmill.server.endpoint import Endpoint, Reply
from bitmill.server.errors import ApiError, own_path
from bitmill.server.guard import API_KEY, ApiKeys, Guard
from bitmill.server.intake import Body, Intake
from bitmill.server.registry import ModelRegistry
from bitmill.server.service import Service

_TRIES = 5
_PREFIX_CHARACTERS = 2048
_PER_REPLICA = MAX_NUM_SEQS // 4  # More would decode little faster, so the rest go to the next replica.
_ROUTER = "ray.serve.experimental.consistent_hash_router:ConsistentHashRouter"
_FORWARDED = ("type", "method", "path", "root_path", "query_string", "headers", API_KEY)


def create_app(
    *names: str | os.PathLike[str],
    replicas: int = 2,
    threads: int = 1,
    api_key: ApiKeys = None,
    allow_hosts: Iterable[str] = (),
    allow_origins: Iterable[str] = (),
    **options: Any,
) -> Any:
    """An application for `ray.serve.run`. Each replica takes `threads` CPUs, and is as `bitmill.server.create_app`."""
    if not names:
        raise ValueError("Name at least one model to serve.")
    guard = Guard(api_key, allow_hosts, allow_origins)
    places = checks.integer("replicas", replicas, 1, 1 << 16) * limits.QUEUE
    router = {"request_router_class": _ROUTER, "request_router_kwargs": {"num_fallback_replicas": replicas - 1}}
    replica = serve.deployment(
        Replica,
        num_replicas=replicas,
        ray_actor_options={"num_cpus": checks.integer("threads", threads, 1, 1 << 16)},
        max_ongoing_requests=_PER_REPLICA,
        max_queued_requests=places,
        graceful_shutdown_timeout_s=limits.DRAIN_SECONDS,
        request_router_config=router,
    )
    gateway = serve.deployment(
        serve.ingress()(Gateway),
        ray_actor_options={"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}},
        max_ongoing_requests=2 * places,
        graceful_shutdown_timeout_s=limits.DRAIN_SECONDS,
    )
    return gateway.bind(replica.bind(names, threads, worker_options(options)), guard)


class Replica:
    def __init__(self, names: Iterable[str | os.PathLike[str]], threads: int, options: LoadOptions) -> None:
        set_num_threads(threads)
        self._app = routed(Service(ModelRegistry.load(names, options)))

    async def answer(self, scope: Scope, body: bytes) -> AsyncIterator[Message]:
        """What the application sends."""
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        outbox: asyncio.Queue[Message] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": body})
        running = asyncio.create_task(self._app(scope, inbox.get, outbox.put))
        running.add_done_callback(lambda _: outbox.put_nowait({}))
        try:
            while message := await outbox.get():
                yield message
            running.result()
        finally:
            running.cancel()


class Gateway:
    def __init__(self, replicas: Any, guard: Guard) -> None:
        self._replicas = replicas
        self._guard = guard

    def __serve_build_asgi_app__(self) -> ASGIApp:
        endpoint = Endpoint(self._forward, Intake())

        async def app(scope: Scope, receive: Any, send: Any) -> None:
            if scope["type"] == "http":
                await endpoint(scope, receive, send)

        return self._guard.around(app)

    async def _forward(self, given: Body, reply: Reply) -> None:
        body = bytes(given.content)
        scope = {name: reply.scope[name] for name in _FORWARDED}
        replicas = self._replicas.options(stream=True, session_id=prefix_key(body))
        for _ in range(_TRIES):
            try:
                await _relay(replicas.answer.remote(scope, body), reply)
                return
            except serve.exceptions.BackPressureError:
                raise ApiError(429, "The queue is full. Try again in a moment.", code="rate_limit_exceeded") from None
            except exceptions.RayActorError:
                if reply.status:
                    break
        refusal = ApiError(503, "The replica that had this request was lost. Send it again.")
        if not reply.status:
            raise refusal
        event = f"event: error\ndata: {json.dumps(refusal.shaped(scope))}\n\n"
        event = json.dumps(refusal.for_ollama()) + "\n" if own_path(scope).startswith("/api/") else event
        await reply.send({"type": "http.response.body", "body": event.encode()})


async def _relay(messages: Any, reply: Reply) -> None:
    """The status waits for the body's first part, since until then the request can be sent again."""
    held = []
    try:
        async for message in messages:
            held.append(message)
            while message["type"] == "http.response.body" and held:
                await reply.send(held.pop(0))
    except (asyncio.CancelledError, ClientDisconnect):
        messages.cancel()
        raise


def prefix_key(body: bytes) -> str:
    """Returns a hash of a prompt's start, up to the first message from a user.

    All the turns of a chat then have the same key.
    """
    try:
        fields = dict(json.loads(body))
        start = [fields.get(name) for name in ("model", "system", "instructions", "prompt")]
        turns = fields.get("messages") or fields.get("input")
        for turn in turns if isinstance(turns, list) else [turns]:
            start.append(turn)
            if not isinstance(turn, dict) or turn.get("role") == "user":
                break
        text = json.dumps(start)
    except (ValueError, TypeError, RecursionError):  # A replica will say what is wrong.
        text = ""
    return hashlib.sha256(text[:_PREFIX_CHARACTERS].encode()).hexdigest()
