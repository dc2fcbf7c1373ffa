"""Ollama's `/api/chat`, `/api/generate` and `/api/embed`. A stream is one line of JSON after another."""

import abc
import datetime
import json
import time
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct

from bitmill.engine.request import TokenOutput
from bitmill.server import limits
from bitmill.server.apis import common
from bitmill.server.apis.handler import GenerationHandler, Job
from bitmill.server.apis.ollama_input import ChatRequest, GenerateRequest, context_of, unknown_options, without_images
from bitmill.server.apis.pooling import PoolingHandler
from bitmill.server.claim import Claim
from bitmill.server.errors import ApiError, Json
from bitmill.server.validation import refuse


class _Generation(GenerationHandler):
    id_prefix = ""
    media_type = "application/x-ndjson"
    prompt_fields: tuple[str, ...]  # With none of these, a request only loads or unloads its model.

    def __init__(self, fields: Json, claim: Claim, api_key: str) -> None:
        self._claim = claim
        self._asked_name = fields.get("model")
        if any(map(fields.get, self.prompt_fields)):
            super().__init__(fields, claim, api_key)
            return
        self.name = self.validate(fields).model
        self.requests = []
        self.is_streamed = False
        if claim.keep_alive == 0:
            claim.unload(self.name)
        else:
            self.name, _ = claim.model(self.name)

    @classmethod
    def unknown_fields(cls, fields: Json) -> set[str]:
        return super().unknown_fields(fields) | unknown_options(fields)

    @property
    def keep_alive(self) -> str:  # type: ignore[override]
        return "".join(self.lines([self._chunk([])]))

    @abc.abstractmethod
    def _said(self, text: str, others: Json) -> Json: ...

    def whole(self) -> Json:
        if not self.requests:
            return self._chunk([]) | {"done": True, "done_reason": "unload" if self._claim.keep_alive == 0 else "load"}
        return self._chunk(self.requests[0].outputs) | self._ending()

    def first_events(self) -> list[Json]:
        return []

    def on_output(self, index: int, output: TokenOutput) -> Iterator[Json]:
        if output.delta.text or output.delta.reasoning or output.delta.tool_calls or output.logprobs:
            yield self._chunk([output])

    def on_end(self, index: int) -> Iterator[Json]:
        yield self._chunk([]) | self._ending()

    def failure(self, error: ApiError) -> Iterator[Json]:
        yield error.for_ollama()

    def lines(self, events: Iterable[Json]) -> Iterator[str]:
        return (json.dumps(event) + "\n" for event in events)

    def _thinking_args(self, request: Any) -> Json:
        assert self.model.description
        return dict(request.thinking_args(self.model.description.thinks))

    def _chunk(self, outputs: list[TokenOutput]) -> Json:
        calls = [
            {"id": call.id, "function": {"index": index, "name": call.name, "arguments": call.arguments}}
            for output in outputs
            for index, call in enumerate(output.delta.tool_calls)
        ]
        others = {"thinking": "".join(output.delta.reasoning for output in outputs), "tool_calls": calls}
        said = self._said("".join(each.delta.text for each in outputs), {k: v for k, v in others.items() if v})
        logprobs = [common.logprobs_json(self.tokenizer, each.logprobs) for each in outputs if each.logprobs]
        chunk = {"model": self._asked_name or self.name, "created_at": timestamp(time.time()), **said, "done": False}
        return chunk | ({"logprobs": logprobs} if logprobs else {})

    def _ending(self) -> Json:
        (request,) = self.requests
        return _durations(self._claim) | {
            "done": True,
            "done_reason": "length" if request.finish_reason == "length" else "stop",
            "prompt_eval_count": request.prompt_length,
            "prompt_eval_duration": _nanoseconds(request.first_token_time - request.started),
            "eval_count": request.answer_length,
            "eval_duration": _nanoseconds(request.last_token_time - request.first_token_time),
        }


class OllamaChat(_Generation):
    request_type = ChatRequest
    prompt_fields = ("messages",)

    def read(self, request: ChatRequest, fields: Json) -> Job:
        params = {"tools": without_nulls(request.tools), "template_args": self._thinking_args(request)}
        chat = [message.in_openai_form(f"messages[{index}]") for index, message in enumerate(request.messages)]
        return Job([chat], request.params() | params)

    def _said(self, text: str, others: Json) -> Json:
        return {"message": {"role": "assistant", "content": text} | others}


class OllamaGenerate(_Generation):
    request_type = GenerateRequest
    prompt_fields = ("prompt", "suffix", "images")

    def read(self, request: GenerateRequest, fields: Json) -> Job:
        self._chat: list[Json] = []
        if request.raw or request.suffix or not self.model.processor.template.source:
            for name in filter(fields.get, ("system", "context", "think", "images")):
                refuse(name, "needs the model's chat template, which this request does not go through.")
            return Job([request.prompt], request.params() | {"raw": True, "suffix": request.suffix or None})
        chat = request.chat()
        self._chat = list(map(without_images, chat))
        return Job([chat], request.params() | {"template_args": self._thinking_args(request)})

    @property
    def kept(self) -> object:
        return self.job.params, self._chat

    def _said(self, text: str, others: Json) -> Json:
        return {"response": text} | others

    def _ending(self) -> Json:
        answer = {"role": "assistant", "content": "".join(each.delta.text for each in self.requests[0].outputs)}
        return super()._ending() | ({"context": context_of([*self._chat, answer])} if self._chat else {})


class _EmbedRequest(Struct, kw_only=True):
    model: str | None = None
    input: str | Annotated[list[str], Meta(max_length=limits.TEXTS)] = ""
    prompt: str = ""  # In the older /api/embeddings.
    truncate: bool = False
    dimensions: Annotated[int, Meta(ge=0)] = 0
    options: Json | None = None


class OllamaEmbed(PoolingHandler):
    """Its vectors have unit length."""

    request_type = _EmbedRequest

    def __init__(self, fields: Json, claim: Claim, api_key: str) -> None:
        given = self.validate(fields)
        own_name, self.model = claim.encoder(given.model, ranks=False)
        self._claim = claim
        self._name = given.model or own_name
        self._width = given.dimensions or self.model.width
        if self._width > self.model.width:
            refuse("dimensions", f"must be from 1 to {self.model.width}.")
        texts = given.input or given.prompt or []
        self.request = self.model.embedding_request([texts] if isinstance(texts, str) else texts, None, given.truncate)

    def whole(self) -> Json:
        vectors = self.request.result()[:, : self._width]
        vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
        counts = {"prompt_eval_count": self.request.tokens} | _durations(self._claim)
        return {"model": self._name, "embeddings": vectors.tolist()} | counts


class OllamaEmbedding(OllamaEmbed):
    """The older `/api/embeddings`, with one vector as the model gives it."""

    def whole(self) -> Json:
        return {"embedding": self.request.result()[:1].ravel().tolist()}


def timestamp(seconds: float) -> str:
    return datetime.datetime.fromtimestamp(seconds, datetime.UTC).isoformat()


def without_nulls(value: Any) -> Any:
    """Ollama's clients fill in a schema's missing keywords with null."""
    if isinstance(value, dict):
        kept = {key: each for key, each in value.items() if each is not None or key in ("const", "default")}
        return {key: without_nulls(each) for key, each in kept.items()}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def _durations(claim: Claim) -> Json:
    total = time.perf_counter() - claim.started
    return {"total_duration": _nanoseconds(total), "load_duration": _nanoseconds(claim.seconds_loading)}


def _nanoseconds(seconds: float) -> int:
    """Clients divide by these."""
    return max(int(seconds * 1e9), 1)
