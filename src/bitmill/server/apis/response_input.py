"""A request to OpenAI's `/v1/responses`, and the translation of its items and tools to messages and functions."""

from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct, field

from bitmill.base.image_input import ImageInput
from bitmill.server.apis.common import (
    AllowedTools,
    GenerationRequest,
    Reasoning,
    RefusalPart,
    ResponseFormat,
    Stops,
    TextPart,
    TopLogprobs,
    texts_of,
)
from bitmill.server.apis.images import ImagePart, content_of, joined
from bitmill.server.errors import Json
from bitmill.server.validation import Unsupported, refuse, validated

_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class _InputText(TextPart, tag="input_text"):
    pass


class _OutputText(TextPart, tag="output_text"):
    pass


class _ReasoningText(Struct):
    type: Literal["reasoning_text", "text", "summary_text"]
    text: str


class _InputImage(ImagePart, tag="input_image"):
    image_url: str = ""
    file_id: Unsupported = None

    def image(self, place: str) -> ImageInput:
        return ImageInput.from_url(place, self.image_url)


_Content = str | list[_InputText | _OutputText | _InputImage | TextPart | RefusalPart] | None


class _MessageItem(Struct, tag="message"):
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content = None


class _ReasoningItem(Struct, tag="reasoning"):
    content: str | list[_ReasoningText] | None = None
    summary: str | list[_ReasoningText] | None = None


class _FunctionCall(Struct, tag="function_call"):
    call_id: str
    name: str
    arguments: str
    namespace: str | None = None


class _CustomCall(Struct, tag="custom_tool_call"):
    call_id: str
    name: str
    input: str
    namespace: str | None = None


class _CallOutput(Struct, tag="function_call_output"):
    call_id: str
    output: _Content = None


class _CustomCallOutput(_CallOutput, tag="custom_tool_call_output"):
    pass


_Item = _MessageItem | _ReasoningItem | _FunctionCall | _CustomCall | _CallOutput | _CustomCallOutput


class _Function(Struct, tag="function"):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _TextFormat(Struct):
    type: Literal["text"] | None = None


class _CustomTool(Struct, tag="custom"):
    name: str
    description: str | None = None
    format: _TextFormat | None = None


class _Namespace(Struct, tag="namespace"):
    name: str
    tools: list[_Function | _CustomTool] = []


class _ChosenTool(Struct):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class _Text(Struct):
    format: ResponseFormat | None = None
    verbosity: Literal["medium"] | None = None


class ResponsesRequest(GenerationRequest, kw_only=True):  # type: ignore[call-arg]
    input: str | list[_Item]
    instructions: str = ""
    prompt: Unsupported = None
    max_output_tokens: Annotated[int, Meta(ge=1, le=2**31)] | None = None
    stop: Stops = ""
    include: list[Any] = field(default_factory=list)
    top_logprobs: TopLogprobs = 0
    tools: list[_Function | _CustomTool | _Namespace] = field(default_factory=list)
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool = True
    text: _Text = field(default_factory=_Text)
    reasoning: Reasoning = field(default_factory=Reasoning)


class Origin(NamedTuple):
    """The names by which the client knows a function."""

    name: str
    namespace: str | None = None
    is_custom: bool = False  # It takes one text, and no JSON.


def with_item_types(fields: Json) -> Json:
    """Returns the fields with a type on each item. One that has none is a message."""
    if not isinstance(items := fields.get("input"), list):
        return fields
    typed = (each | {"type": each.get("type") or "message"} if isinstance(each, dict) else each for each in items)
    return fields | {"input": list(typed)}


def messages_of(request: ResponsesRequest) -> list[Json]:
    messages: list[Json] = [{"role": "system", "content": request.instructions}] if request.instructions else []
    items = [_MessageItem("user", request.input)] if isinstance(request.input, str) else request.input
    for index, item in enumerate(items):
        _add(messages, item, f"input[{index}]")
    if not messages:
        refuse("input", "must hold at least one message.")
    return messages


def _add(messages: list[Json], item: _Item, place: str) -> None:
    match item:
        case _CallOutput():
            output = content_of(item.output, f"{place}.output")
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": output})
        case _FunctionCall() | _CustomCall():
            arguments = item.arguments if isinstance(item, _FunctionCall) else {"input": item.input}
            function = {"name": _full_name(item.namespace, item.name), "arguments": arguments}
            _turn(messages).setdefault("tool_calls", []).append({"id": item.call_id, "function": function})
        case _ReasoningItem():
            if texts := texts_of(item.content) or texts_of(item.summary):
                turn = _turn(messages)
                turn["reasoning_content"] = "\n".join(filter(None, [turn.get("reasoning_content"), *texts]))
        case _MessageItem(role="assistant"):
            turn = _turn(messages)
            turn["content"] = joined(turn["content"], content_of(item.content, f"{place}.content"))
        case _MessageItem():
            messages.append({"role": item.role, "content": content_of(item.content, f"{place}.content")})


def _turn(messages: list[Json]) -> Json:
    """Returns the assistant's open message. Reasoning, text and calls come as separate items, and make one."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": ""})
    return messages[-1]


def tools_of(request: ResponsesRequest) -> tuple[Json, dict[str, Origin]]:
    """Returns the keywords of `SamplingParams` for tools, and how the client knows each function."""
    functions = []
    origins = {}
    for entry in request.tools:
        namespace = entry.name if isinstance(entry, _Namespace) else None
        for tool in entry.tools if isinstance(entry, _Namespace) else [entry]:
            name = _full_name(namespace, tool.name)
            function: Json = {"name": name, "description": tool.description, "parameters": _FREE_TEXT}
            if isinstance(tool, _Function):
                function |= {"parameters": tool.parameters, "strict": tool.strict}
            functions.append(function)
            origins[name] = Origin(tool.name, namespace, isinstance(tool, _CustomTool))
    choice = request.tool_choice
    if isinstance(choice, dict):
        if choice.get("type") == "allowed_tools":
            return validated(choice, AllowedTools, "tool_choice").params(functions), origins
        chosen = validated(choice, _ChosenTool, "tool_choice")
        choice = {"name": _full_name(chosen.namespace, chosen.name)}
    return {"tools": functions, "tool_choice": choice}, origins


def _full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name
