"""The one kind of job that every API is translated to, and what an API's handler must do to translate."""

import abc
import json
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from msgspec import Struct

from bitmill.base import cancellation
from bitmill.engine.loaded_model import LoadedModel
from bitmill.engine.request import Request, TokenOutput
from bitmill.engine.request_factory import Prompt, RequestFactory
from bitmill.server.apis import common
from bitmill.server.apis.parties import party_of
from bitmill.server.claim import Claim
from bitmill.server.errors import ApiError, Json
from bitmill.server.validation import refuse_unsupported, validated
from bitmill.text.output_parser import Delta
from bitmill.text.sampling_params import SamplingParams
from bitmill.text.tools.call_stream import CallPart

_encode = json.JSONEncoder(separators=(",", ":")).encode


@dataclass
class Job:
    prompts: list[Prompt]
    params: Json  # Keywords for `SamplingParams`.
    n: int = 1  # Answers to each prompt.
    has_prompt_logprobs: bool = False

    def requests(self, model: LoadedModel, party: str) -> list[Request]:
        params = SamplingParams(**self.params, cache_salt=party)
        factory = RequestFactory(model, model.processor.generation.with_default_sampling(params))
        first_scored = 1 if self.has_prompt_logprobs else None
        return [request for prompt in self.prompts for request in factory.requests(prompt, self.n, first_scored)]


class ApiHandler(abc.ABC):
    """Handles one call of one API."""

    request_type: ClassVar[type[Struct]]
    unsupported: ClassVar[
        Mapping[str, tuple[Any, ...]]
    ] = {}  # Fields that would change the answer, but for these values.

    @abc.abstractmethod
    def __init__(self, fields: Json, claim: Claim, api_key: str) -> None: ...

    @abc.abstractmethod
    def whole(self) -> Json:
        """Returns the answer, if it is not streamed."""

    def validate(self, fields: Json) -> Any:
        request = validated(fields, self.request_type)
        is_moot = fields.get("ignore_eos")  # Then no answer ends before `min_tokens`.
        refuse_unsupported(fields | ({"min_tokens": 0} if is_moot else {}), self.request_type, self.unsupported)
        return request

    @classmethod
    def unknown_fields(cls, fields: Json) -> set[str]:
        return fields.keys() - {*cls.request_type.__struct_encode_fields__, *cls.unsupported, *common.HARMLESS}


class GenerationHandler(ApiHandler):
    """Handles a call that generates text. Events are encoded as they are yielded, so they may share parts."""

    unsupported = common.UNSUPPORTED
    id_prefix: str
    keep_alive = ": ping\n\n"
    last_line = ""
    media_type = "text/event-stream"
    tells_progress = False

    def __init__(self, fields: Json, claim: Claim, api_key: str) -> None:
        request = self.validate(fields)
        self.name, self.model = claim.language_model(request.model)
        self.tokenizer = self.model.processor.tokenizer
        self.is_streamed: bool = request.stream
        self.id = self.id_prefix + uuid.uuid4().hex
        self.created = int(time.time())
        self.job = self.read(request, fields)
        self.requests = self.job.requests(self.model, party_of(api_key, request))
        self._call_streams = [each.parser.call_stream() for each in self.requests]
        self.job.prompts = []  # Their tokens are all that is needed now.

    @property
    def kept(self) -> object:
        """What it still holds of the body."""
        return self.job.params

    @abc.abstractmethod
    def read(self, request: Any, fields: Json) -> Job:
        """Translates a request of `request_type`. `fields` is the same as plain JSON."""

    @abc.abstractmethod
    def first_events(self) -> Iterable[Json]: ...

    @abc.abstractmethod
    def on_output(self, index: int, output: TokenOutput) -> Iterable[Json]: ...

    @abc.abstractmethod
    def on_end(self, index: int) -> Iterable[Json]: ...

    def progress_events(self) -> Iterable[Json]:
        return ()

    def pieces(self, index: int, delta: Delta) -> list[tuple[str, str] | CallPart]:
        """Returns what a token adds: "reasoning" or "text" with some of it, or a part of a call."""
        texts: list[tuple[str, str] | CallPart] = [("reasoning", delta.reasoning), ("text", delta.text)]
        texts = [each for each in texts if each[1]]
        if not (calls := self._call_streams[index]):
            return texts
        is_in_call = calls.has_begun
        parts = [*calls.add(delta.call_text if self.is_streamed else ""), *calls.finish(delta.tool_calls)]
        return [*parts, *texts] if is_in_call else [*texts, *parts]

    def last_events(self) -> Iterable[Json]:
        return ()

    @abc.abstractmethod
    def failure(self, error: ApiError) -> Iterable[Json]: ...

    def lines(self, events: Iterable[Json]) -> Iterator[str]:
        for event in events:
            cancellation.check()
            name = f"event: {event['type']}\n" if "type" in event else ""
            yield f"{name}data: {_encode(event)}\n\n"

    def replay(self) -> None:
        """Builds the whole answer of an API whose answer is what its only stream adds up to."""
        for output in self.requests[0].outputs:
            list(self.on_output(0, output))
        list(self.on_end(0))
