"""What OpenAI's two older APIs share: an answer is a list of choices."""

import abc
import time
from collections.abc import Iterator

from msgspec import Struct, field

from bitmill.server.apis.common import (
    Choices,
    GenerationRequest,
    ResponseFormat,
    Stops,
    timings_of,
)
from bitmill.server.apis.handler import GenerationHandler
from bitmill.server.claim import Claim
from bitmill.server.errors import ApiError, Json


class StreamOptions(Struct):
    include_usage: bool | None = None


class ChoicesRequest(GenerationRequest, kw_only=True):  # type: ignore[call-arg]
    n: Choices = 1
    stop: Stops = ""
    return_progress: bool = False
    response_format: ResponseFormat = field(default_factory=ResponseFormat)
    stream_options: StreamOptions = field(default_factory=StreamOptions)

    def shared_params(self) -> Json:
        return self.sampling(self.stop) | self.response_format.params("response_format.json_schema")


class ChoicesHandler(GenerationHandler):
    whole_object: str
    chunk_object: str
    last_line = "data: [DONE]\n\n"

    def __init__(self, fields: Json, claim: Claim, api_key: str) -> None:
        super().__init__(fields, claim, api_key)
        self._streams_usage = fields.get("stream_options", {}).get("include_usage")
        self.tells_progress = bool(fields.get("return_progress"))
        self._heading = {"id": self.id, "created": self.created, "model": self.name}
        self._chunk = self._heading | {"object": self.chunk_object} | ({"usage": None} if self._streams_usage else {})

    @abc.abstractmethod
    def choice(self, index: int) -> Json: ...

    def whole(self) -> Json:
        choices = [
            {"index": index, "finish_reason": request.finish_reason} | self.choice(index)
            for index, request in enumerate(self.requests)
        ]
        return self._heading | {"object": self.whole_object, "choices": choices, "usage": self._usage()}

    def chunk(self, index: int, **choice: object) -> Json:
        return self._chunk | {"choices": [{"index": index, "finish_reason": None, "logprobs": None} | choice]}

    def last_events(self) -> Iterator[Json]:
        if self._streams_usage:
            timings = {"timings": timings_of(self.requests[0])} if self.tells_progress else {}
            yield self._chunk | {"choices": [], "usage": self._usage()} | timings

    def progress_events(self) -> Iterator[Json]:
        if self.tells_progress and not (request := self.requests[0]).outputs:
            counts = {"total": request.prompt_length, "cache": request.cached_tokens}
            counts |= {
                "processed": request.computed_tokens,
                "time_ms": int(1000 * (time.perf_counter() - request.started)),
            }
            yield self._chunk | {"choices": [], "prompt_progress": counts}

    def failure(self, error: ApiError) -> Iterator[Json]:
        yield error.for_openai()

    def _usage(self) -> Json:
        """A prompt counts once, however many answers it has."""
        firsts = self.requests[:: self.job.n]
        read = sum(request.prompt_length for request in firsts)
        written = sum(request.answer_length for request in self.requests)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(request.cached_tokens for request in firsts)},
            "completion_tokens_details": {"reasoning_tokens": sum(each.reasoning_tokens for each in self.requests)},
        }
