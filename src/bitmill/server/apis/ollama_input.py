"""Requests to Ollama's `/api/chat` and `/api/generate`, and their translation to a `Job`."""

import json
import math
import re
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from bitmill.server.apis import common
from bitmill.server.apis.common import GenerationRequest, TopLogprobs
from bitmill.server.apis.images import with_listed_images
from bitmill.server.errors import Json
from bitmill.server.validation import Unsupported, refuse, refuse_unsupported, validated

# They are about Ollama's own use of the machine. bitmill always has the model's whole context.
_HARMLESS_OPTIONS = """
    num_ctx num_keep num_batch num_gpu main_gpu num_thread use_mmap use_mlock numa low_vram f16_kv draft_num_predict
    penalize_newline mirostat_tau mirostat_eta mirostat typical_p tfs_z
"""
_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_DURATION = rf"(\d{{1,15}}\.?\d{{0,15}}|\.\d{{1,15}})({'|'.join(_SECONDS)})"


class _Options(GenerationRequest, kw_only=True):  # type: ignore[call-arg]
    num_predict: Annotated[int, Meta(le=2**31)] = -1
    repeat_last_n: int | None = None
    stop: common.Stops = ""


class OllamaRequest(GenerationRequest, kw_only=True):  # type: ignore[call-arg]
    stream: bool = True
    options: Json = field(default_factory=dict)
    format: Literal["", "json"] | Json = ""
    think: bool | Literal["low", "medium", "high", "max"] | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    # They shorten a chat that is too long, and we refuse one.
    truncate: bool = False
    shift: bool = False

    def params(self) -> Json:
        """Returns keywords for `SamplingParams`."""
        given = {name: value for name, value in self.options.items() if value is not None}
        options = validated(given, _Options, "options")
        refuse_unsupported(given, _Options, common.UNSUPPORTED)
        form = {"type": "object"} if self.format == "json" else self.format or None
        return options.sampling(options.stop) | {
            "max_tokens": options.num_predict if options.num_predict > 0 else None,
            "penalty_last_n": options.repeat_last_n,
            "json_schema": form,
            "strict": False,
            "logprobs": self.logprobs,
            "top_logprobs": self.top_logprobs,
        }

    def thinking_args(self, can_think: bool) -> Json:
        """As in Ollama, a model that can think does so unless it is told not to."""
        if self.think and not can_think:
            refuse("think", "is set, but this model does not support thinking.")
        effort = self.think if isinstance(self.think, str) else None
        return self.template_args(effort, self.think is not False if can_think else None)


class _Function(Struct):
    name: str
    arguments: Json | None = None


class _Call(Struct):
    function: _Function
    id: str | None = None


class _Message(Struct):
    role: str
    content: str | None = None
    thinking: str | None = None
    images: list[str] | None = None
    tool_calls: list[_Call] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None

    def in_openai_form(self, place: str) -> Json:
        calls = [
            {"function": {"name": call.function.name, "arguments": call.function.arguments or {}}}
            | ({"id": call.id} if call.id else {})
            for call in self.tool_calls or ()
        ]
        others = {"reasoning_content": self.thinking, "tool_calls": calls}
        others |= {"name": self.tool_name, "tool_call_id": self.tool_call_id}
        content = with_listed_images(self.content or "", self.images, f"{place}.images")
        message = {"role": self.role.lower(), "content": content}
        return message | {key: value for key, value in others.items() if value}


class ChatRequest(OllamaRequest, kw_only=True):  # type: ignore[call-arg]
    messages: list[_Message] = field(default_factory=list)
    tools: list[Json] = field(default_factory=list)


class GenerateRequest(OllamaRequest, kw_only=True):  # type: ignore[call-arg]
    prompt: str = ""
    images: list[str] = field(default_factory=list)
    suffix: str = ""
    system: str = ""
    template: Literal[""] | Unsupported = None
    raw: bool = False
    context: list[Annotated[int, Meta(ge=0)]] = field(default_factory=list)

    def chat(self) -> list[Json]:
        try:
            earlier = validated(json.loads(bytes(self.context) or "[]"), list[_Message], "context")
        except (ValueError, RecursionError):
            refuse("context", "must be one that this server gave.")
        turns = [each.in_openai_form("context") for each in earlier if not (self.system and each.role == "system")]
        system = [{"role": "system", "content": self.system}] if self.system else []
        return [*system, *turns, {"role": "user", "content": with_listed_images(self.prompt, self.images, "images")}]


def context_of(chat: list[Json]) -> list[int]:
    """Ollama's clients take `context` for an encoding of the chat, and send it back. Ours is its JSON's bytes."""
    return list(json.dumps(chat).encode())


def without_images(message: Json) -> Json:
    """As in Ollama, a `context` holds no images."""
    content = message["content"]
    texts = [content] if isinstance(content, str) else [part["text"] for part in content if "text" in part]
    return message | {"content": "\n".join(texts)}


def unknown_options(fields: Json) -> set[str]:
    options = fields.get("options")
    known = {*_Options.__struct_encode_fields__, *_HARMLESS_OPTIONS.split()}
    return options.keys() - known if isinstance(options, dict) else set()


def seconds_of(keep_alive: Any) -> float | None:
    """Reads seconds, or a duration such as "1h30m". A negative one is for ever."""
    if isinstance(keep_alive, str) and re.fullmatch(r"-?\d{1,15}", keep_alive):
        keep_alive = int(keep_alive)
    if isinstance(keep_alive, str) and re.fullmatch(f"-?(?:{_DURATION}){{1,8}}", keep_alive):
        seconds = sum(float(count) * _SECONDS[unit] for count, unit in re.findall(_DURATION, keep_alive))
        keep_alive = -seconds if keep_alive.startswith("-") else seconds
    if keep_alive is not None and type(keep_alive) not in (int, float):
        refuse("keep_alive", 'must be a number of seconds, or a duration such as "10m".')
    return None if keep_alive is None else float(keep_alive) if 0 <= keep_alive < 1e9 else math.inf
