"""Gives a tool call's arguments as JSON while they are being written, whatever the model's own format.

The text so far is closed as if the string that it ends in ended there, and is then parsed as a whole call would be.
"""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from bitmill.text.tools.argument_formats import PythonArguments, TaggedArguments, is_text
from bitmill.text.tools.definitions import ToolCall, Tools, call_id
from bitmill.text.tools.tool_parser import ToolParser

_HERE = "TheTextEndsHere"
_DEPTHS: tuple[Any, ...] = (_HERE, [_HERE], {"a": _HERE}, [{"a": _HERE}])
# What may turn out to be the start of a closing tag, or of an escaped character.
_UNSURE = re.compile(r"(?:\s*<[^<>]{0,32}|\s+|(?:\\(?:[uxU][0-9a-fA-F]{0,8})?)+)\Z")
_GROWTH = 128  # The text is parsed again once it has grown by one part in so many, which bounds the work.


class CallPart(NamedTuple):
    number: int
    id: str
    name: str
    text: str  # More of its arguments.
    is_first: bool


class CallStream:
    def __init__(self, tool_parser: ToolParser, tools: Tools, call_key: str, *, enforced: bool) -> None:
        self._parser = tool_parser
        self._tools = tools
        self._key = call_key
        self._enforced = enforced
        self._closings = [tool_parser.write([("f", {"a": each})]).partition(_HERE)[2] for each in _DEPTHS]
        if isinstance(tool_parser.argument_format, PythonArguments):
            self._closings += [each.replace('"', "'") for each in self._closings]
        self._written = ""
        self._parsed_length = 0
        self._sent: list[tuple[str, str]] = []  # Each call's id, and its arguments so far.

    @property
    def has_begun(self) -> bool:
        return bool(self._sent)

    def add(self, text: str) -> Iterator[CallPart]:
        self._written += text
        if not text or len(self._written) < self._parsed_length * (1 + 1 / _GROWTH):
            return
        self._parsed_length = len(self._written)
        for number, call in enumerate(self._calls_so_far()):
            if not self._goes_on(number, call.id, text := arguments_of(call).partition(_HERE)[0]):
                return
            yield from self._send(number, call, text)

    def finish(self, calls: Sequence[ToolCall]) -> Iterator[CallPart]:
        """What has been sent cannot be taken back. A call that turned out otherwise follows as a further one."""
        for number, call in enumerate(calls):
            text = arguments_of(call)
            yield from self._send(number if self._goes_on(number, call.id, text) else len(self._sent), call, text)

    def _calls_so_far(self) -> list[ToolCall]:
        start, end = self._written[:-64], _UNSURE.sub("", self._written[-64:])
        for closing in self._closings:
            calls, _ = self._parser.read(start + end + _HERE + closing, self._tools, enforced=self._enforced)
            if calls and self._is_in_string(*calls[-1]):
                kept = calls if self._tools.several else calls[:1]
                return [ToolCall(call_id(self._key, number, call[0]), *call) for number, call in enumerate(kept)]
        return []

    def _is_in_string(self, name: str, arguments: dict[str, Any]) -> bool:
        """Between tags, only the schema tells a string from the start of a number or a list."""
        if name not in self._tools.schemas or not arguments:
            return False
        key, value = list(arguments.items())[-1]
        if isinstance(value, str) and isinstance(tagged := self._parser.argument_format, TaggedArguments):
            may_be_null = len(value) < len(f" null {_HERE}")
            may_have_ended = any(tag in value for tag in (tagged.after_value + " " + tagged.after_call).split())
            return not may_be_null and not may_have_ended and is_text(key, self._tools.schemas[name])
        return _HERE in str(value)

    def _goes_on(self, number: int, id: str, text: str) -> bool:
        if number >= len(self._sent):
            return number == len(self._sent)
        sent_id, sent = self._sent[number]
        return id == sent_id and (text.startswith(sent) if number == len(self._sent) - 1 else text == sent)

    def _send(self, number: int, call: ToolCall, text: str) -> Iterator[CallPart]:
        is_first = number == len(self._sent)
        is_taken = is_first and any(id == call.id for id, _ in self._sent)
        id = call_id(call.id) if is_taken else call.id
        sent = "" if is_first else self._sent[number][1]
        self._sent[number : number + 1] = [(id, text)]
        if text != sent:
            yield CallPart(number, id, call.name, text[len(sent) :], is_first)


def arguments_of(call: ToolCall) -> str:
    return json.dumps(call.arguments, ensure_ascii=False)
