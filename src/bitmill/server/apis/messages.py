"""Anthropic's `/v1/messages`."""

from collections.abc import Iterator
from typing import Any

from bitmill.engine.request import TokenOutput
from bitmill.engine.request_factory import encode_chat, tools_of
from bitmill.server.apis import common
from bitmill.server.apis.handler import ApiHandler, GenerationHandler, Job
from bitmill.server.apis.message_input import MessagesRequest, TokenCountRequest, job_of
from bitmill.server.claim import Claim
from bitmill.server.errors import ApiError, Json
from bitmill.text.limits import MAX_CHARACTERS
from bitmill.text.sampling_params import SamplingParams
from bitmill.text.tools.call_stream import CallPart

_SIGNATURE = "unsigned"  # Clients drop a thinking block that has none.
_UNENDED = dict.fromkeys(("stop_reason", "stop_sequence", "stop_details", "container"))
_BESIDE_TEXT: dict[str, Json] = {"thinking": {"signature": ""}, "text": {"citations": None}}


class AnthropicMessages(GenerationHandler):
    request_type = MessagesRequest
    id_prefix = "msg_"
    keep_alive = 'event: ping\ndata: {"type":"ping"}\n\n'

    def read(self, request: MessagesRequest, fields: Json) -> Job:
        self._blocks: list[Json] = []
        self._is_open = False
        job = job_of(request)
        job.params["max_tokens"] = request.max_tokens
        return job

    def whole(self) -> Json:
        self.replay()
        return self._message() | self._ending()

    def first_events(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self._message()}

    def on_output(self, index: int, output: TokenOutput) -> Iterator[Json]:
        for piece in self.pieces(index, output.delta):
            yield from self._call(piece) if isinstance(piece, CallPart) else self._write(*piece)
        if not self.is_streamed:
            for block, call in zip(self._blocks[::-1], output.delta.tool_calls[::-1], strict=False):
                block["input"] = call.arguments

    def _write(self, kind: str, text: str) -> Iterator[Json]:
        kind = "thinking" if kind == "reasoning" else kind
        if not self._is_open or self._blocks[-1]["type"] != kind:
            yield from self._open({"type": kind, kind: ""} | _BESIDE_TEXT[kind])
        self._blocks[-1][kind] += text
        yield self._delta({"type": f"{kind}_delta", kind: text})

    def _call(self, part: CallPart) -> Iterator[Json]:
        if part.is_first:
            block = {"type": "tool_use", "id": part.id, "name": part.name, "input": {}}
            yield from self._open(block | {"caller": {"type": "direct"}})
        yield self._delta({"type": "input_json_delta", "partial_json": part.text})

    def on_end(self, index: int) -> Iterator[Json]:
        yield from self._close()
        yield {"type": "message_delta", "delta": _UNENDED | self._ending(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def failure(self, error: ApiError) -> Iterator[Json]:
        yield error.for_anthropic()

    def _open(self, block: Json) -> Iterator[Json]:
        yield from self._close()
        self._blocks.append(block)
        self._is_open = True
        yield {"type": "content_block_start", "index": len(self._blocks) - 1, "content_block": block}

    def _delta(self, delta: Json) -> Json:
        return {"type": "content_block_delta", "index": len(self._blocks) - 1, "delta": delta}

    def _close(self) -> Iterator[Json]:
        if self._is_open:
            self._is_open = False
            if self._blocks[-1]["type"] == "thinking":
                self._blocks[-1]["signature"] = _SIGNATURE
                yield self._delta({"type": "signature_delta", "signature": _SIGNATURE})
            yield {"type": "content_block_stop", "index": len(self._blocks) - 1}

    def _message(self) -> Json:
        message = {"id": self.id, "type": "message", "role": "assistant", "model": self.name, "content": self._blocks}
        return message | _UNENDED | {"usage": self._usage()}

    def _ending(self) -> Json:
        (request,) = self.requests
        stop = request.parser.stop_string
        if request.finish_reason == "stop" and stop in (self.job.params["stop"] or ()):
            return {"stop_reason": "stop_sequence", "stop_sequence": stop}
        is_full = request.max_tokens != self.job.params["max_tokens"]
        cut = "model_context_window_exceeded" if is_full else "max_tokens"
        reasons = {"stop": "end_turn", "tool_calls": "tool_use", "length": cut}
        return {"stop_reason": reasons[request.finish_reason], "stop_sequence": None}

    def _usage(self) -> Json:
        (request,) = self.requests
        return {
            "input_tokens": request.prompt_length - request.cached_tokens,
            "cache_read_input_tokens": request.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": request.answer_length,
            "output_tokens_details": {"thinking_tokens": request.reasoning_tokens},
            **dict.fromkeys(("cache_creation", "inference_geo", "server_tool_use", "service_tier")),
        }


class TokenCount(ApiHandler):
    """The count also covers a chat that is longer than the context, since that is what a client wants to find out."""

    request_type = TokenCountRequest
    unsupported = common.UNSUPPORTED

    def __init__(self, fields: Json, claim: Claim, api_key: str) -> None:
        request = self.validate(fields)
        _, model = claim.language_model(request.model)
        job = job_of(request)
        params = SamplingParams(**job.params)
        chat: Any = job.prompts[0]
        if not model.processor.template.source:
            raise ValueError("This model has no chat template, so it takes no messages. Use /v1/completions.")
        self._count = len(encode_chat(model, chat, MAX_CHARACTERS, tools_of(params), params.template_args).ids)

    def whole(self) -> Json:
        return {"input_tokens": self._count}
