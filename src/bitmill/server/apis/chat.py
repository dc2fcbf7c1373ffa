"""OpenAI's `/v1/chat/completions`."""

from collections.abc import Iterator
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from bitmill.base.image_input import ImageInput
from bitmill.engine.request import TokenOutput
from bitmill.engine.results import Completion
from bitmill.server.apis import common
from bitmill.server.apis.choices import ChoicesHandler, ChoicesRequest
from bitmill.server.apis.common import (
    AllowedTools,
    Reasoning,
    RefusalPart,
    TextPart,
    TokenLimit,
    TopLogprobs,
)
from bitmill.server.apis.handler import Job
from bitmill.server.apis.images import ImagePart, content_of
from bitmill.server.errors import Json
from bitmill.server.validation import Unsupported, UnsupportedList, refuse, validated
from bitmill.text.tools.call_stream import CallPart, arguments_of
from bitmill.text.tools.definitions import ToolCall


class _ToolCall(Struct):
    type: Literal["function"] | None = None


class _ImageUrl(Struct):
    url: str


class _Image(ImagePart, tag="image_url"):
    image_url: _ImageUrl | str

    def image(self, place: str) -> ImageInput:
        return ImageInput.from_url(place, self.image_url if isinstance(self.image_url, str) else self.image_url.url)


class _Message(Struct):
    """The chat template also gets any other keys that a message has."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart | RefusalPart | _Image] | None = None
    tool_calls: list[_ToolCall] | None = None
    audio: Unsupported = None
    function_call: Unsupported = None
    images: UnsupportedList = None


class _Tool(Struct, kw_only=True):
    type: Literal["function"] | None = None
    function: Json


class _Request(ChoicesRequest, kw_only=True):  # type: ignore[call-arg]
    messages: Annotated[list[_Message], Meta(min_length=1)]
    max_tokens: TokenLimit = -1
    max_completion_tokens: TokenLimit | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: list[_Tool] = field(default_factory=list)
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool = True
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    reasoning_effort: str | None = None
    reasoning: Reasoning = field(default_factory=Reasoning)


class ChatCompletions(ChoicesHandler):
    request_type = _Request
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def read(self, request: _Request, fields: Json) -> Job:
        messages = [
            given | {"content": content_of(message.content, f"messages[{index}].content")}
            for index, (message, given) in enumerate(zip(request.messages, fields["messages"], strict=True))
        ]
        max_tokens = request.max_tokens if request.max_completion_tokens is None else request.max_completion_tokens
        params = {
            "max_tokens": None if max_tokens == -1 else max_tokens,
            "logprobs": request.logprobs,
            "top_logprobs": request.top_logprobs,
            "parallel_tool_calls": request.parallel_tool_calls,
            "template_args": request.template_args(request.reasoning_effort or request.reasoning.effort)
            | _continuing(request),
        }
        return Job([messages], params | _tools(request) | request.shared_params(), request.n)

    def choice(self, index: int) -> Json:
        done = Completion.of(self.requests[index])
        message: Json = {
            "role": "assistant",
            "content": done.text or (None if done.tool_calls else ""),
            "refusal": None,
        }
        if done.reasoning:
            message["reasoning_content"] = done.reasoning
        if done.tool_calls:
            message["tool_calls"] = list(map(_call, done.tool_calls))
        logprobs = None if done.logprobs is None else self._logprobs(self.requests[index].outputs)
        return {"message": message, "logprobs": logprobs}

    def first_events(self) -> Iterator[Json]:
        for index in range(len(self.requests)):
            yield self.chunk(index, delta={"role": "assistant", "content": ""})

    def on_output(self, index: int, output: TokenOutput) -> Iterator[Json]:
        pieces = self.pieces(index, output.delta)
        parts = {"reasoning_content": output.delta.reasoning, "content": output.delta.text}
        delta = {name: text for name, text in parts.items() if text}
        if delta or output.logprobs:
            yield self.chunk(index, delta=delta, logprobs=self._logprobs([output]) if output.logprobs else None)
        for part in (each for each in pieces if isinstance(each, CallPart)):
            function = {"arguments": part.text} | ({"name": part.name} if part.is_first else {})
            call = {"index": part.number, "function": function}
            call |= {"id": part.id, "type": "function"} if part.is_first else {}
            yield self.chunk(index, delta={"tool_calls": [call]})

    def on_end(self, index: int) -> Iterator[Json]:
        yield self.chunk(index, delta={}, finish_reason=self.requests[index].finish_reason)

    def _logprobs(self, outputs: list[TokenOutput]) -> Json:
        return {
            "content": [common.logprobs_json(self.tokenizer, p.logprobs) for p in outputs if p.logprobs],
            "refusal": None,
        }


def _continuing(request: _Request) -> Json:
    """Unless the request says otherwise, a last message from the assistant is continued."""
    last = request.messages[-1]
    if request.continue_final_message and request.add_generation_prompt:
        refuse("add_generation_prompt", "starts a new message, and continue_final_message does not. Leave one out.")
    goes_on = request.continue_final_message or request.add_generation_prompt is False
    if goes_on and (last.role != "assistant" or last.tool_calls or request.continue_final_message is False):
        param = "continue_final_message" if request.continue_final_message else "add_generation_prompt"
        refuse(param, "asks to go on with the last message, which must then be a text of the assistant's.")
    return {"continue_final_message": False} if request.continue_final_message is False else {}


def _tools(request: _Request) -> Json:
    functions = [tool.function for tool in request.tools]
    choice = request.tool_choice
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        return validated(choice.get("allowed_tools"), AllowedTools, "tool_choice.allowed_tools").params(functions)
    return {"tools": functions, "tool_choice": choice}


def _call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": arguments_of(call)}
    return {"id": call.id, "type": "function", "function": function}
