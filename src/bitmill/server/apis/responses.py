"""OpenAI's `/v1/responses`. Nothing is stored, so each request brings its whole conversation."""

import itertools
import json
import time
from collections.abc import Iterator
from typing import Any

from bitmill.engine.request import TokenOutput
from bitmill.server.apis import common
from bitmill.server.apis.handler import GenerationHandler, Job
from bitmill.server.apis.response_input import Origin, ResponsesRequest, messages_of, tools_of, with_item_types
from bitmill.server.errors import ApiError, Json
from bitmill.text.sampling_params import SamplingParams
from bitmill.text.templates.messages import plain_data
from bitmill.text.tools.call_stream import CallPart

# What a response repeats of its request, and the defaults.
_REPEATED: Json = {
    **dict.fromkeys(("instructions", "max_output_tokens", "reasoning", "user")),
    **dict.fromkeys(("max_tool_calls", "safety_identifier", "prompt_cache_key")),
    "metadata": {},
    "parallel_tool_calls": True,
    "tool_choice": "auto",
    "tools": [],
    "top_logprobs": 0,
    "text": {"format": {"type": "text"}},
}
_SAMPLING = ("temperature", "top_p", "presence_penalty", "frequency_penalty")


def _in_full(repeated: Json) -> Json:
    """A response has the fields that a request may leave out."""
    optional = dict.fromkeys(("description", "parameters", "strict"))
    text = {"format": {"type": "text"}} | {key: value for key, value in repeated["text"].items() if value}
    if text["format"].get("type") == "json_schema":
        text["format"] = {"description": None, "strict": False} | text["format"]
    return {
        "tools": [optional | tool if tool["type"] == "function" else tool for tool in repeated["tools"]],
        "reasoning": None
        if repeated["reasoning"] is None
        else {"effort": None, "summary": None} | repeated["reasoning"],
        "text": text,
    }


class Responses(GenerationHandler):
    request_type = ResponsesRequest
    id_prefix = "resp_"

    def validate(self, fields: Json) -> Any:
        return super().validate(with_item_types(fields))

    def read(self, request: ResponsesRequest, fields: Json) -> Job:
        params, self._origins = tools_of(request)
        params |= {
            "max_tokens": request.max_output_tokens,
            "logprobs": "message.output_text.logprobs" in request.include,
            "top_logprobs": request.top_logprobs,
            "parallel_tool_calls": request.parallel_tool_calls,
            "template_args": request.template_args(request.reasoning.effort),
        }
        params |= request.text.format.params("text.format") if request.text.format else {}
        self._output: list[Json] = []
        self._part: Json | None = None  # Of the last item, while its text grows.
        self._arguments: str | None = None  # Of the last item, while it is a call that grows.
        self._logprobs: list[Json] = []  # Of tokens whose text is still held back.
        self._response = plain_data({name: fields.get(name, default) for name, default in _REPEATED.items()})
        self._response |= {"id": self.id, "object": "response", "created_at": self.created, "model": self.name}
        self._response |= {"status": "in_progress", "output": self._output, "store": False, "truncation": "disabled"}
        self._response |= dict.fromkeys(
            ("error", "incomplete_details", "usage", "previous_response_id", "completed_at")
        )
        self._response |= {"background": False, "service_tier": "default"} | _in_full(self._response)
        self._numbers = itertools.count()
        generation = self.model.processor.generation
        sampling = request.sampling(request.stop)
        used = generation.with_own_sampling(generation.with_default_sampling(SamplingParams(**sampling)))
        self._response |= {name: getattr(used, name) for name in _SAMPLING}
        return Job([messages_of(request)], params | sampling)

    @property
    def kept(self) -> object:
        return self.job.params, self._response

    def whole(self) -> Json:
        self.replay()
        return dict(self._response)

    def first_events(self) -> Iterator[Json]:
        yield self._event("created", response=self._response)
        yield self._event("in_progress", response=self._response)

    def on_output(self, index: int, output: TokenOutput) -> Iterator[Json]:
        delta = output.delta
        if output.logprobs and not output.is_reasoning:
            self._logprobs.append(common.logprobs_json(self.tokenizer, output.logprobs))
        for piece in self.pieces(index, delta):
            if isinstance(piece, CallPart):
                yield from self._call(piece)
            else:
                yield from self._write("output_text" if piece[0] == "text" else "reasoning_text", piece[1])

    def on_end(self, index: int) -> Iterator[Json]:
        (request,) = self.requests
        status = "incomplete" if request.finish_reason == "length" else "completed"
        if not self._output:
            yield from self._open("output_text")
        yield from self._close(status)
        self._response["status"] = status
        self._response["completed_at"] = int(time.time()) if status == "completed" else None
        self._response["incomplete_details"] = {"reason": "max_output_tokens"} if status == "incomplete" else None
        self._response["usage"] = {
            "input_tokens": request.prompt_length,
            "input_tokens_details": {"cached_tokens": request.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": request.answer_length,
            "output_tokens_details": {"reasoning_tokens": request.reasoning_tokens},
            "total_tokens": len(request.tokens),
        }
        yield self._event(status, response=self._response)

    def failure(self, error: ApiError) -> Iterator[Json]:
        details = {"code": "invalid_prompt" if error.status == 400 else "server_error", "message": str(error)}
        yield self._event("failed", response=self._response | {"status": "failed", "error": details})

    def _write(self, kind: str, text: str) -> Iterator[Json]:
        if not self._part or self._part["type"] != kind:
            yield from self._close("completed")
            yield from self._open(kind)
        assert self._part
        self._part["text"] += text
        scored = {}
        if kind == "output_text":
            scored["logprobs"], self._logprobs = self._logprobs, []
            self._part["logprobs"] += scored["logprobs"]
        yield self._about_item(f"{kind}.delta", content_index=0, delta=text, **scored)

    def _open(self, kind: str) -> Iterator[Json]:
        is_text = kind == "output_text"
        item: Json = {"type": "message", "role": "assistant"} if is_text else {"type": "reasoning", "summary": []}
        yield self._add("msg" if is_text else "rs", item | {"content": []})
        self._part = {"type": kind, "text": ""} | ({"annotations": [], "logprobs": []} if is_text else {})
        self._output[-1]["content"].append(self._part)
        yield self._about_item("content_part.added", content_index=0, part=self._part)

    def _close(self, status: str) -> Iterator[Json]:
        if self._arguments is not None:
            yield from self._close_call(self._arguments, status)
        if part := self._part:
            self._part = None
            whole = {name: part[name] for name in ("text", "logprobs") if name in part}
            yield self._about_item(f"{part['type']}.done", content_index=0, **whole)
            yield self._about_item("content_part.done", content_index=0, part=part)
            yield self._finish(status)

    def _call(self, part: CallPart) -> Iterator[Json]:
        """A custom tool takes one text, which comes whole."""
        origin = self._origins.get(part.name, Origin(part.name))
        if part.is_first:
            yield from self._close("completed")
            item = (
                {"type": "custom_tool_call", "input": ""}
                if origin.is_custom
                else {"type": "function_call", "arguments": ""}
            )
            item |= {"call_id": part.id, "name": origin.name}
            yield self._add("fc", item | ({"namespace": origin.namespace} if origin.namespace else {}))
        self._arguments = (self._arguments or "") + part.text
        if not origin.is_custom:
            yield self._about_item("function_call_arguments.delta", delta=part.text)

    def _close_call(self, text: str, status: str) -> Iterator[Json]:
        self._arguments = None
        item = self._output[-1]
        field = "input" if "input" in item else "arguments"
        try:
            arguments = json.loads(text)
        except ValueError:  # The model broke off.
            arguments, status = {}, "incomplete"
        item[field] = str(arguments.get("input", text)) if field == "input" else text
        if field == "input":
            yield self._about_item("custom_tool_call_input.delta", delta=item[field])
        yield self._about_item(f"{item['type']}_{field}.done", name=item["name"], **{field: item[field]})
        yield self._finish(status)

    def _add(self, prefix: str, item: Json) -> Json:
        id = f"{prefix}_{self.id.removeprefix(self.id_prefix)}{len(self._output)}"
        self._output.append({"id": id, "status": "in_progress"} | item)
        return self._event("output_item.added", output_index=len(self._output) - 1, item=self._output[-1])

    def _finish(self, status: str) -> Json:
        self._output[-1]["status"] = status
        return self._event("output_item.done", output_index=len(self._output) - 1, item=self._output[-1])

    def _about_item(self, kind: str, **fields: Any) -> Json:
        return self._event(kind, item_id=self._output[-1]["id"], output_index=len(self._output) - 1, **fields)

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers)} | fields
