"""Takes an answer apart, as it comes, into thoughts, text and tool calls."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from bitmill.text.dialects import Dialect
from bitmill.text.stops import certain_length, first_of
from bitmill.text.tools import ToolCall, Tools, call_id


@dataclass(frozen=True)
class Thoughts:
    """How a family marks them."""

    opening: str
    closing: str
    before_text: str = ""  # What it must write before its text.
    debris: tuple[str, ...] = ()  # Other markers that are no part of the text.


PLAIN_THOUGHTS = Thoughts("<think>", "</think>")
_THOUGHTS = {
    "<|channel|>": Thoughts(
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        "<|channel|>final<|message|>",
        ("<|channel|>commentary<|message|>", "<|end|>", "<|start|>assistant"),
    ),
    "<channel|>": Thoughts("<|channel>thought\n", "<channel|>"),
    "[THINK]": Thoughts("[THINK]", "[/THINK]"),
    "<response>": Thoughts("<think>", "</think>", debris=("<response>", "</response>")),
    "think>": PLAIN_THOUGHTS,
}


def thoughts_of(template: str) -> Thoughts | None:
    return next((thoughts for sign, thoughts in _THOUGHTS.items() if sign in template), None)


@dataclass(frozen=True)
class Style:
    thoughts: Thoughts | None  # None if its template knows of none.
    dialect: Dialect


@dataclass
class Delta:
    reasoning: str = ""
    text: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


class AnswerReader:
    """The result does not depend on how the answer is cut into pieces. Whitespace around a marker is dropped.

    A thought counts only before any text. Calls are given at the end, when it is known that they parse.
    """

    def __init__(self, style: Style | None, tools: Tools | None, *, is_thinking: bool, prompt: Sequence[int]) -> None:
        """With no style, all is text."""
        self._style = style
        self._thoughts = (style and style.thoughts) or PLAIN_THOUGHTS
        self._tools = tools
        self._key = call_id(prompt) if tools else ""
        self.is_thinking = self._follows_marker = is_thinking
        self._has_text = self._is_calling = False
        self._held = ""

    def read(self, piece: str, *, is_last: bool = False) -> Delta:
        delta = Delta()
        self._held += piece
        while not self._is_calling and self._read_to_marker(delta, is_last):
            pass
        if self._is_calling and is_last:
            self._read_calls(delta)
        return delta

    def _markers(self) -> list[str]:
        thoughts = self._thoughts
        if not self._style:
            return []
        if self.is_thinking:
            return [thoughts.closing]
        markers = [*filter(None, [thoughts.before_text]), *thoughts.debris]
        markers += self._style.dialect.openings if self._tools else ()
        start = self._held.lstrip()[: len(thoughts.opening)]
        return [*markers, thoughts.opening] if not self._has_text and thoughts.opening.startswith(start) else markers

    def _read_to_marker(self, delta: Delta, is_last: bool) -> bool:
        """Returns whether there was one."""
        held = self._held
        markers = self._markers()
        if not (found := first_of(markers, held)):
            is_open = markers and not is_last
            certain = len(held[: certain_length(markers, held)].rstrip()) if is_open else len(held)
            self._give(delta, held[:certain])
            self._held = held[certain:]
            return False
        index, marker = found
        before = held[:index].rstrip()
        self._give(delta, before)
        assert self._style
        if self._tools and marker in self._style.dialect.openings and not self.is_thinking:
            self._is_calling = True
            self._held = held[len(before) :]  # If it does not parse, all of it is text.
            return True
        self._held = held[index + len(marker) :]
        self.is_thinking = marker == self._thoughts.opening
        self._follows_marker = not self._has_text
        return True

    def _give(self, delta: Delta, text: str) -> None:
        if not (text := text.lstrip() if self._follows_marker else text):
            return
        self._follows_marker = False
        if self.is_thinking:
            delta.reasoning += text
        else:
            delta.text += text
            self._has_text = True

    def _read_calls(self, delta: Delta) -> None:
        assert self._style and self._tools
        calls, rest = self._style.dialect.read(self._held, self._tools)
        self._give(delta, f"\n{rest}" if calls and rest and self._has_text else rest)
        kept = calls if self._tools.several else calls[:1]
        delta.tool_calls = [ToolCall(call_id(self._key, index, call), *call) for index, call in enumerate(kept)]
