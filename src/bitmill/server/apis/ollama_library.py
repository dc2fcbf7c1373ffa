"""Ollama's `/api/tags`, `/api/show`, `/api/ps` and `/api/pull`."""

import asyncio
import hashlib
import json
import threading
import time
from collections.abc import AsyncIterator
from concurrent.futures import Future

from msgspec import Struct

from bitmill.base import housekeeping
from bitmill.checkpoints import opening
from bitmill.checkpoints.description import Description
from bitmill.checkpoints.store.hub import locate, snapshots, tower_files
from bitmill.checkpoints.store.hub.names import HubName
from bitmill.checkpoints.store.hub.sizes import Planned
from bitmill.server.apis.handler import ApiHandler
from bitmill.server.apis.ollama import timestamp
from bitmill.server.claim import Claim
from bitmill.server.endpoint import Reply
from bitmill.server.errors import ApiError, Json
from bitmill.server.intake import Body
from bitmill.server.registry import ModelRegistry
from bitmill.server.residency import Slot
from bitmill.server.validation import parse, validated

VERSION = "0.24.0"  # Of Ollama, whose API this is. Clients decide by it what they may ask.
_FOR_EVER = 200 * 365 * housekeeping.DAY
_OLLAMAS_SPELLING = {"repetition_penalty": "repeat_penalty"}


class _Named(Struct, kw_only=True):
    model: str = ""
    name: str = ""  # The older spelling.
    stream: bool = True
    insecure: bool = False
    verbose: bool = False
    system: str = ""
    template: str = ""
    options: Json | None = None


def tags(registry: ModelRegistry) -> Json:
    def entry(name: str, slot: Slot) -> Json:
        own = slot.description
        return _heading(name, own) | _about(own) | {"size": own.file_bytes}

    return {"models": [entry(*each) for each in registry.all().items()]}


def ps(registry: ModelRegistry) -> Json:
    def entry(slot: Slot) -> Json:
        stats = registry.stats(slot.name)
        return _heading(slot.name, slot.description) | {
            "size": slot.nbytes + stats.kv_bytes,
            "size_vram": 0,
            "expires_at": timestamp(time.time() + min(slot.seconds_left, _FOR_EVER)),
            "context_length": slot.description.context,
            "requests": len(slot.users),
        }

    return {"models": list(map(entry, registry.loaded))}


class Show(ApiHandler):
    request_type = _Named

    def __init__(self, fields: Json, claim: Claim, api_key: str) -> None:
        given = self.validate(fields)
        self._slot = claim.registry.find(given.model or given.name, need="run")

    def whole(self) -> Json:
        own = self._slot.description
        parameters = [f"{_OLLAMAS_SPELLING.get(name, name)} {value:g}" for name, value in own.sampling.items()]
        facts = {"general.architecture": own.family, "general.parameter_count": own.weights}
        sizes = {f"{own.family}.context_length": own.context, f"{own.family}.embedding_length": own.width}
        return _about(own) | {
            "modelfile": "\n".join([f"FROM {self._slot.name}", *(f"PARAMETER {each}" for each in parameters)]),
            "parameters": "\n".join(parameters),
            "template": own.template,
            "details": _details(own),
            "model_info": facts | sizes,
        }


class Pulls:
    """Downloads go on if their client hangs up. One runs at a time."""

    def __init__(self, registry: ModelRegistry, are_allowed: bool) -> None:
        self._registry = registry
        self._are_allowed = are_allowed
        self._downloads: dict[HubName, tuple[Future[object], list[Planned]]] = {}

    async def answer(self, body: Body, reply: Reply) -> None:
        given = validated(parse(body.content), _Named)
        statuses = self._statuses(given.model or given.name)
        if given.stream:
            await reply.events((json.dumps(each).encode() + b"\n" async for each in statuses), "application/x-ndjson")
            return
        *_, last = [each async for each in statuses]
        if "error" in last:
            raise ApiError(400, last["error"])
        await reply.json(json.dumps(last).encode())

    async def _statuses(self, wanted: str) -> AsyncIterator[Json]:
        try:
            await asyncio.to_thread(self._registry.find, wanted)
        except ApiError as error:
            if error.status != 404:
                raise
            name, (done, planned) = self._start(wanted)
            yield {"status": "pulling manifest"}
            while not done.done():
                await asyncio.sleep(0.25)
                yield _progress(name, planned[-1]) if planned else {"status": "pulling manifest"}
            if failure := done.exception():
                yield {"error": str(failure)}
                return
        yield {"status": "success"}

    def _start(self, wanted: str) -> tuple[HubName, tuple[Future[object], list[Planned]]]:
        if not self._are_allowed:
            raise ApiError(403, "This server downloads nothing. Use `bitmill pull`, or start it with --allow-pull.")
        spelt = wanted.removesuffix(":latest").removeprefix("hf.co/").removeprefix("huggingface.co/")
        address = f"https://hf.co/{spelt}"  # So that it cannot be taken for a path.
        if not (name := HubName.parse(address)) or "/" not in name.repository:
            raise ApiError(400, "bitmill pulls only from Hugging Face. Give a name like hf.co/owner/model:Q4_K_M.")
        self._downloads = {key: each for key, each in self._downloads.items() if not each[0].done()}
        if self._downloads.keys() - {name}:
            raise ApiError(429, "Another model is being pulled. Try again when it has come.")
        if name not in self._downloads:
            done, planned = self._downloads[name] = Future(), []

            def download() -> None:
                try:
                    tower_files.complete(path := locate(address, None, opening.vet, planned.append))
                    done.set_result(path)
                except Exception as error:
                    done.set_exception(error)

            threading.Thread(target=download, name="bitmill-pull", daemon=True).start()
        return name, self._downloads[name]


def _progress(name: HubName, planned: Planned) -> Json:
    completed = min(housekeeping.size_of(snapshots.repository_folder(name) / "blobs"), planned.nbytes)
    digest = "sha256:" + hashlib.sha256(planned.name.encode()).hexdigest()  # Clients key their bars by it.
    return {"status": f"pulling {planned.name}", "digest": digest, "total": planned.nbytes, "completed": completed}


def _heading(name: str, own: Description) -> Json:
    spelt = name.removeprefix("ollama:")
    return {"name": spelt, "model": spelt, "digest": own.digest, "details": _details(own)}


def _about(own: Description) -> Json:
    has = {"completion": own.writes, "embedding": own.task == "embed", "rerank": own.task == "rank"}
    has |= {"tools": own.task == "chat", "thinking": own.thinks, "insert": own.fills_in, "vision": own.sees}
    return {"capabilities": [name for name in has if has[name]], "modified_at": timestamp(own.modified)}


def _details(own: Description) -> Json:
    size = f"{own.weights / 1e9:.1f}B" if own.weights >= 1e9 else f"{own.weights / 1e6:.0f}M"
    details = {"parent_model": "", "format": own.format, "family": own.family, "families": [own.family]}
    return details | {"parameter_size": size, "quantization_level": own.type, "context_length": own.context}
