"""A request to Anthropic's `/v1/messages`, as messages in OpenAI's form and our settings."""

from collections.abc import Iterator

from bitmill.engine.settings import Settings
from bitmill.server.apis import common
from bitmill.server.errors import Json
from bitmill.server.fields import Fields
from bitmill.server.job import Job

# Claude Code opens its system prompt with this. It changes between requests, and so would spoil the prefix cache.
_BILLING = "x-anthropic-billing-header:"
_BLOCKS = {
    "user": ("text", "tool_result"),
    "assistant": ("text", "thinking", "redacted_thinking", "tool_use"),
    "system": ("text",),
}


def job_of(fields: Fields) -> Job:
    system = [text for text in fields.texts("system", "text") if not text.startswith(_BILLING)]
    if not (turns := [each for message in fields.children("messages") for each in _messages(message)]):
        fields.refuse("messages", "must hold at least one message.")
    messages = common.with_one_system_message([*({"role": "system", "content": text} for text in system), *turns])
    output = fields.child("output_config")
    form = output.child("format") or fields.child("output_format")
    thinks = fields.child("thinking").get("type", str, default="disabled") != "disabled"
    settings: Settings = {"max_tokens": fields.count("max_tokens", 0)}
    settings |= _tools(fields)
    settings |= common.json_form(form, form)
    settings |= common.template_arguments(fields, output.get("effort", str), thinks)
    return Job([_joined(messages)], settings | common.sampling(fields, "stop_sequences"))


def _messages(message: Fields) -> Iterator[Json]:
    """Results of tools are messages of their own, and come first."""
    role = message.choice("role", *_BLOCKS)
    if isinstance(content := message.need("content", str, list), str):
        yield {"role": role, "content": content}
        return
    texts = []
    own: Json = {}
    for block in message.children("content"):
        match block.choice("type", *_BLOCKS[role]):
            case "text":
                texts.append(block.need("text", str))
            case "thinking":
                own["reasoning_content"] = own.get("reasoning_content", "") + block.need("thinking", str)
            case "tool_use":
                function = {"name": block.need("name", str), "arguments": block.need("input", dict)}
                own.setdefault("tool_calls", []).append({"id": block.need("id", str), "function": function})
            case "tool_result":
                text = ("Error: " if block.get("is_error", bool) else "") + "\n".join(block.texts("content", "text"))
                yield {"role": "tool", "tool_call_id": block.need("tool_use_id", str), "content": text}
    if texts or own:
        yield {"role": role, "content": "\n".join(texts)} | own


def _joined(messages: list[Json]) -> list[Json]:
    """Turns of one role in a row are one turn. Few templates take a system message after the start."""
    joined: list[Json] = []
    for message in messages:
        role = "user" if joined and message["role"] == "system" else message["role"]
        if joined and role == joined[-1]["role"] != "tool":
            last = joined.pop()
            calls = last.get("tool_calls", []) + message.get("tool_calls", [])
            text = "\n".join(filter(None, [last["content"], message["content"]]))
            message = last | message | {"content": text} | ({"tool_calls": calls} if calls else {})
        joined.append(message | {"role": role})
    return joined


def _tools(fields: Fields) -> Settings:
    functions = []
    for tool in fields.children("tools"):
        tool.choice("type", "custom", default="custom")
        functions.append(tool.entries | {"type": "function", "parameters": tool.need("input_schema", dict)})
    chosen = fields.child("tool_choice")
    kind = chosen.choice("type", "auto", "none", "any", "tool", default="auto")
    choice = {"name": chosen.need("name", str)} if kind == "tool" else kind.replace("any", "required")
    is_parallel = not chosen.get("disable_parallel_tool_use", bool)
    return {"tools": functions, "tool_choice": choice, "parallel_tool_calls": is_parallel}
