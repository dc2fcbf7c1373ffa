"""A request to Anthropic's `/v1/messages`, and its translation to messages in OpenAI's form."""

from collections.abc import Iterator
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from bitmill.base.image_input import ImageInput
from bitmill.server.apis.common import GenerationRequest, ResponseFormat, Stops, TextPart, texts_of
from bitmill.server.apis.handler import Job
from bitmill.server.apis.images import ImagePart, content_of, joined
from bitmill.server.errors import Json
from bitmill.server.validation import refuse

# Claude Code opens its system prompt with this. It changes between requests, and so would spoil the prefix cache.
_BILLING = "x-anthropic-billing-header:"


class _Tool(Struct, kw_only=True):
    type: Literal["custom"] | None = None
    name: str
    description: str | None = None
    input_schema: Json
    strict: bool | None = None


class _ResultReference(Struct, tag="tool_reference"):
    text: str = field(name="tool_name")


class _ImageSource(Struct):
    type: str
    data: str = ""


class _Image(ImagePart, tag="image"):
    source: _ImageSource

    def image(self, place: str) -> ImageInput:
        if self.source.type != "base64":
            raise ValueError(f"{place} must have a source of type base64. bitmill fetches no URL and keeps no files.")
        return ImageInput.from_base64(place, self.source.data)


class _ToolResult(Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[TextPart | _Image | _ResultReference] | None = None
    is_error: bool | None = None


class _Thinking(Struct, tag="thinking"):
    thinking: str


class _RedactedThinking(Struct, tag="redacted_thinking"):
    pass


class _ToolUse(Struct, tag="tool_use"):
    id: str
    name: str
    input: Json


class _ToolReference(Struct, tag="tool_reference"):
    name: str


class _ToolDefinition(Struct, tag="tool_definition"):
    definition: _Tool


class _ToolAddition(Struct, tag="tool_addition"):
    tool: _ToolReference | _ToolDefinition


class _ToolRemoval(Struct, tag="tool_removal"):
    tool: _ToolReference | _ToolDefinition


class _Message(Struct, tag_field="role", kw_only=True):
    clear_at: Literal["never", "next_user_message"] | None = None


class _UserMessage(_Message, tag="user"):
    content: str | list[TextPart | _Image | _ToolResult]


class _AssistantMessage(_Message, tag="assistant"):
    content: str | list[TextPart | _Thinking | _RedactedThinking | _ToolUse]


class _SystemMessage(_Message, tag="system"):
    content: str | list[TextPart | _ToolAddition | _ToolRemoval]


_AnyMessage = _UserMessage | _AssistantMessage | _SystemMessage


class _ToolChoice(Struct):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _ThinkingConfig(Struct):
    type: str = "disabled"


class _OutputConfig(Struct):
    format: ResponseFormat | None = None
    effort: str | None = None


class TokenCountRequest(GenerationRequest, kw_only=True):  # type: ignore[call-arg]
    messages: list[_AnyMessage]
    system: str | list[TextPart] = ""
    stop_sequences: Stops = ""
    tools: list[_Tool] = field(default_factory=list)
    tool_choice: _ToolChoice = field(default_factory=_ToolChoice)
    thinking: _ThinkingConfig = field(default_factory=_ThinkingConfig)
    output_config: _OutputConfig = field(default_factory=_OutputConfig)
    output_format: ResponseFormat = field(default_factory=ResponseFormat)


class MessagesRequest(TokenCountRequest, kw_only=True):  # type: ignore[call-arg]
    max_tokens: Annotated[int, Meta(ge=0, le=2**31)]


def job_of(request: TokenCountRequest) -> Job:
    system = "\n\n".join(filter(None, map(_without_billing, texts_of(request.system))))
    shown = _uncleared(request.messages)
    if not (turns := [each for index, message in shown for each in _messages(message, f"messages[{index}].content")]):
        refuse("messages", "must hold at least one message.")
    messages = [{"role": "system", "content": system}, *turns] if system else turns
    output = request.output_config
    params = (
        output.format.params("output_config.format") if output.format else request.output_format.params("output_format")
    )
    params["template_args"] = request.template_args(output.effort, request.thinking.type != "disabled")
    return Job([_joined(messages)], params | _tools(request) | request.sampling(request.stop_sequences))


def _without_billing(text: str) -> str:
    return text.partition("\n")[2].lstrip() if text.startswith(_BILLING) else text


def _uncleared(messages: list[_AnyMessage]) -> list[tuple[int, _AnyMessage]]:
    """Each with its index. A system message may ask to be shown only until the user's next one."""
    last = max((index for index, each in enumerate(messages) if isinstance(each, _UserMessage)), default=0)
    return [
        (index, each) for index, each in enumerate(messages) if each.clear_at != "next_user_message" or index >= last
    ]


def _messages(message: _AnyMessage, place: str) -> Iterator[Json]:
    """Yields the message in OpenAI's form. Results of tools are messages of their own there, and come first."""
    role = message.__struct_config__.tag
    if isinstance(message.content, str):
        yield {"role": role, "content": message.content}
        return
    own: Json = {}
    for index, block in enumerate(message.content):
        match block:
            case _Thinking():
                own["reasoning_content"] = own.get("reasoning_content", "") + block.thinking
            case _ToolUse():
                function = {"name": block.name, "arguments": block.input}
                own.setdefault("tool_calls", []).append({"id": block.id, "function": function})
            case _ToolResult():
                content = content_of(block.content, f"{place}[{index}].content")
                if block.is_error:
                    content = f"Error: {content}" if isinstance(content, str) else joined("Error:", content)
                yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": content}
    if own or any(isinstance(block, TextPart | _Image) for block in message.content):
        yield {"role": role, "content": content_of(message.content, place)} | own


def _joined(messages: list[Json]) -> list[Json]:
    """The user's turns in a row are one turn, and so are the assistant's."""
    turns: list[Json] = []
    for message in messages:
        if turns and message["role"] == turns[-1]["role"] in ("user", "assistant"):
            last = turns.pop()
            calls = last.get("tool_calls", []) + message.get("tool_calls", [])
            names = [name for name in ("content", "reasoning_content") if name in last or name in message]
            texts = {name: joined(last.get(name, ""), message.get(name, "")) for name in names}
            message = last | texts | ({"tool_calls": calls} if calls else {})
        turns.append(message)
    return turns


def _offered(request: TokenCountRequest) -> list[_Tool]:
    """System messages may add and remove tools. A deferred tool is offered at once, since bitmill has no search."""
    tools = {tool.name: tool for tool in request.tools}
    if len(tools) < len(request.tools):
        refuse("tools", "has two with the same name. Rename one.")
    removed: set[str] = set()
    blocks = (block for each in request.messages if not isinstance(each.content, str) for block in each.content)
    for change in (block for block in blocks if isinstance(block, _ToolAddition | _ToolRemoval)):
        tool = change.tool.definition if isinstance(change.tool, _ToolDefinition) else change.tool
        if isinstance(tool, _Tool):
            tools[tool.name] = tool
        if isinstance(change, _ToolRemoval):
            removed.add(tool.name)
        elif tool.name in tools:
            removed.discard(tool.name)
        else:
            refuse("messages", f"add the tool {tool.name!r:.100}, which is not among the tools.")
    return [tool for name, tool in tools.items() if name not in removed]


def _tools(request: TokenCountRequest) -> Json:
    functions = [
        {"name": tool.name, "description": tool.description, "parameters": tool.input_schema, "strict": tool.strict}
        for tool in _offered(request)
    ]
    chosen = request.tool_choice
    choice = {"name": chosen.name} if chosen.type == "tool" else chosen.type.replace("any", "required")
    return {"tools": functions, "tool_choice": choice, "parallel_tool_calls": not chosen.disable_parallel_tool_use}
