"""A caller's messages, as plain data in which no text can pass for a special token."""

import dataclasses
import hashlib
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from bitmill.base import cancellation
from bitmill.text import limits
from bitmill.text.tokenizers.tokenizer import any_of, well_formed

Message = dict[str, Any]
Messages = Sequence[Mapping[str, Any]]

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_DEEPEST = 64
_WRONG_PROMPT = 'prompt must be a string, token ids, or a list of {"role": str, "content": str} messages.'


def plain_messages(prompt: Any, context: int) -> list[dict[str, Any]]:
    """Returns messages as transformers hands them to a template: without nulls, and with reasoning under each name."""
    if not isinstance(prompt, Sequence) or not prompt:
        raise TypeError(_WRONG_PROMPT)
    characters = 0

    def counted(text: str) -> str:
        nonlocal characters
        characters += len(text) + 1
        limits.require_few_characters(characters, context)
        return text

    messages = []
    for given in _map_text(counted, list(prompt)):
        if not _is_message(given):
            raise TypeError(_WRONG_PROMPT)
        message = {key: value for key, value in given.items() if value is not None}
        if isinstance(message.get("content"), list):
            message["content"] = "\n".join(map(text_of, message["content"]))
        if reasonings := [message[key] for key in _REASONING_KEYS if key in message]:
            message = {"thinking": reasonings[0], **message, "reasoning_content": reasonings[0]}
        messages.append(message)
    return messages


def plain_data(value: Any) -> Any:
    return _map_text(str, value)


def _is_message(message: Any) -> bool:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        return False
    content = message.get("content")
    return isinstance(content, str | list) or (
        content is None and ("tool_calls" in message or message["role"] != "user")
    )


def text_of(part: Any) -> str:
    kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
    if kind not in ("text", "refusal") or not isinstance(part.get(kind), str):
        raise ValueError(
            f"A message has a part of type {kind!r:.100}, and bitmill reads only text and images. Leave it out."
        )
    return str(part[kind])


def _map_text(change: Callable[[str], str], value: Any, depth: int = 0) -> Any:
    """JSON's types alone, with `change` applied to every string, keys included."""
    if depth > _DEEPEST:
        raise ValueError(f"A message or a schema is nested more than {_DEEPEST} deep, or holds itself. Flatten it.")
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif hasattr(value, "model_dump"):  # The objects of OpenAI's client.
        value = value.model_dump()
    if isinstance(value, Mapping):
        cancellation.check()
        return {_map_text(change, str(key)): _map_text(change, item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_text(change, item, depth + 1) for item in value]
    if value is None or isinstance(value, int | float):
        return value
    return change(well_formed(str.__str__(value) if isinstance(value, str) else str(value)))


class SpecialTokenEscaper:
    """Replaces the first character of what spells a special token with digits, which any filter leaves alone.

    So is the start of one at the end of a field, which the next field could complete.
    """

    def __init__(self, specials: Collection[str]) -> None:
        self._spelt = any_of(specials)
        self._starts = {token[:length] for token in specials for length in range(1, len(token))}
        self._longest = max(map(len, specials), default=0)

    def escape(self, messages: Any) -> tuple[Any, Callable[[str], str]]:
        """Escapes special tokens, and also returns what undoes that."""
        # No message can hold its own digest.
        mark = f"{int.from_bytes(hashlib.sha256(ascii(messages).encode()).digest()[:8]):020}"

        def hide(text: str, place: int) -> str:
            return f"{text[:place]}{mark}{ord(text[place]):07}{text[place + 1 :]}"

        def escaped(text: str) -> str:
            text = self._spelt.sub(lambda match: hide(match[0], 0), text)
            end = len(text.rstrip())  # Templates trim.
            for place in reversed(range(max(end - self._longest, 0), end)):
                if text[place:end] in self._starts and not text[place].isalnum():
                    return hide(text, place)
            return text

        def unescaped(text: str) -> str:
            return re.sub(mark + r"([01]\d{6})", lambda match: chr(int(match[1])), text)

        return _map_text(escaped, messages), unescaped
