"""Takes an answer apart, as it comes, into reasoning, text and tool calls."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from bitmill.text.reasoning_parser import CHANNELS, THINK_TAGS, ReasoningParser
from bitmill.text.stops import StopStrings, certain_length, first_of
from bitmill.text.tokenizers.tokenizer import any_of
from bitmill.text.tools.call_stream import CallStream
from bitmill.text.tools.definitions import ToolCall, Tools, call_id
from bitmill.text.tools.tool_parser import ParsedCall, ToolParser

_MAX_CALLS_IN_REASONING = 64


@dataclass(frozen=True)
class OutputFormat:
    reasoning_parser: ReasoningParser | None  # None if its template knows of none.
    tool_parser: ToolParser

    @property
    def markers(self) -> list[str]:
        reasoning_parser = self.reasoning_parser or THINK_TAGS
        return [
            reasoning_parser.opening.strip(),
            reasoning_parser.closing,
            *reasoning_parser.debris,
            *self.tool_parser.markers,
        ]


@dataclass(slots=True)
class Delta:
    raw: str = ""  # As the model wrote it.
    reasoning: str = ""
    text: str = ""
    tool_calls: Sequence[ToolCall] = ()
    call_text: str = ""  # More of the calls that are being written, for `CallStream`.


@dataclass(frozen=True)
class ParserOptions:
    """Says how the answers to one prompt are taken apart."""

    output_format: OutputFormat | None  # With none, all is text.
    tools: Tools | None
    call_key: str  # What the ids of its calls are made from.
    is_thinking: bool  # At the start.
    stops: Sequence[str] = ()  # These count only in the text,
    marker_stops: Sequence[str] = ()  # and these, which each name a marker, anywhere.
    has_enforced_text: bool = False
    has_enforced_calls: bool = False


class OutputParser:
    """The result does not depend on how the answer is cut into pieces. Whitespace around a marker is dropped.

    Reasoning counts only before any text. Calls are given at the end, when it is known that they parse.
    """

    def __init__(self, options: ParserOptions) -> None:
        self._options = options
        self._reasoning_parser = (options.output_format and options.output_format.reasoning_parser) or THINK_TAGS
        self._start_markers = (
            options.output_format.tool_parser.start_markers if options.output_format and options.tools else ()
        )
        self._stops = StopStrings(options.stops)
        self._marker_stops = StopStrings(options.marker_stops)
        self.is_thinking = self._follows_marker = options.is_thinking
        self._has_text = self._is_calling = False
        self._held = ""  # What is not taken apart yet.
        self._raw = ""  # What a stop string could still cut off.
        self._call_length = 0

    def call_stream(self) -> CallStream | None:
        options = self._options
        if not options.output_format or not options.tools:
            return None
        tool_parser = options.output_format.tool_parser
        return CallStream(tool_parser, options.tools, options.call_key, enforced=options.has_enforced_calls)

    @property
    def has_stop_strings(self) -> bool:
        return bool(self._options.stops or self._options.marker_stops)

    @property
    def stop_string(self) -> str:
        """The one that has ended the answer, if any."""
        return self._stops.found or self._marker_stops.found

    def read(self, piece: str, ending: str = "") -> Delta:
        """The last piece comes with the reason for the ending: "stop" or "length"."""
        delta = Delta()
        if self._stops.found:
            return delta
        piece = self._marker_stops.release(piece, is_last=bool(ending))
        self._held += piece
        self._raw += piece
        while not self._is_calling and not self._stops.found and self._read_to_marker(delta, ending):
            pass
        if self._is_calling and not ending:
            delta.call_text, self._call_length = self._held[self._call_length :], len(self._held)
        if ending and not self._stops.found:
            self._flush(delta)
            if self._is_calling:
                self._read_calls(delta)
        may_be_cut = self._stops.found or (self._stops.stops and self._is_in_text and not ending)
        certain = len(self._raw) - len(self._stops.held + self._held) if may_be_cut else len(self._raw)
        delta.raw, self._raw = self._raw[:certain], self._raw[certain:]
        return delta

    @property
    def _is_in_text(self) -> bool:
        return not self.is_thinking and not self._is_calling

    def _markers(self) -> list[str]:
        reasoning_parser = self._reasoning_parser
        if self.is_thinking:
            return [reasoning_parser.closing]
        at_start = [reasoning_parser.opening, reasoning_parser.closing]
        anywhere = [*reasoning_parser.debris, *self._start_markers]
        if self._options.has_enforced_text:
            at_start += anywhere
            anywhere = []
        start = self._held.lstrip()
        return anywhere + [each for each in at_start if not self._has_text and each.startswith(start[: len(each)])]

    def _read_to_marker(self, delta: Delta, ending: str) -> bool:
        """Returns whether there was one."""
        markers = self._markers() if self._options.output_format else []
        if found := first_of(markers, self._held):
            index, marker = found
            self._give_start(delta, index)
            if not self._stops.found:
                self._flush(delta)
                self._pass(marker)
            return True
        if ending == "stop" and self.is_thinking and (calls := self._calls_that_end_reasoning()) is not None:
            self._give_start(delta, calls)
            self.is_thinking = False
            self._is_calling = True
        elif ending or not markers:
            self._give_start(delta, len(self._held), is_whole=True)
        else:
            # Reasoning may end in calls, and never be closed.
            start_markers = self._start_markers if self.is_thinking else ()
            first_call, _ = first_of(start_markers, self._held) or (len(self._held), "")
            self._give_start(delta, min(certain_length([*markers, *start_markers], self._held), first_call))
        return False

    def _pass(self, marker: str) -> None:
        if marker in self._start_markers and not self.is_thinking:
            self._is_calling = True
            return
        self._held = self._held.partition(marker)[2]
        self.is_thinking = marker == self._reasoning_parser.opening
        self._follows_marker = not self._has_text

    def _give_start(self, delta: Delta, length: int, *, is_whole: bool = False) -> None:
        """Gives so much of what is held. Unless that `is_whole`, white space at its end waits for what follows."""
        start = self._held[:length]
        text = start.lstrip() if self._follows_marker else start
        ends_in_stop = self._is_in_text and (self._has_text or text.strip()) and self._stops.would_find(text)
        waiting = 0 if is_whole or ends_in_stop else len(text) - len(text.rstrip())
        self._held = self._held[length - waiting :]
        if not (text := text[: len(text) - waiting]):
            return
        self._follows_marker = False
        if self.is_thinking:
            delta.reasoning += text
        else:
            delta.text += self._stops.release(text)
            self._has_text = True

    def _flush(self, delta: Delta) -> None:
        delta.text += self._stops.release("", is_last=True)

    def _calls_in(self, text: str) -> tuple[list[ParsedCall], str]:
        options = self._options
        assert options.output_format and options.tools
        return options.output_format.tool_parser.read(text, options.tools, enforced=options.has_enforced_calls)

    def _calls_that_end_reasoning(self) -> int | None:
        """Returns where whole calls start that nothing follows."""
        starts = [found.start() for found in any_of(self._start_markers).finditer(self._held)]
        for start in starts[-_MAX_CALLS_IN_REASONING:]:
            calls, rest = self._calls_in(self._held[start:])
            if calls and not rest:
                return start
        return None

    def _read_calls(self, delta: Delta) -> None:
        assert self._options.tools
        calls, rest = self._calls_in(self._held)
        if not self._has_text:
            rest = rest.lstrip() if self._follows_marker else rest
        elif calls and rest:
            rest = f"\n{rest}"
        delta.text += rest
        kept = calls if self._options.tools.several else calls[:1]
        key = self._options.call_key
        delta.tool_calls = [ToolCall(call_id(key, index, call[0]), *call) for index, call in enumerate(kept)]


class HarmonyParser(OutputParser):
    """Parses gpt-oss's Harmony format, in which each message has a header. No part of a header is text."""

    _CONTROLS = tuple(f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "end", "return", "call"))
    _RECIPIENT = "to=functions."
    _is_in_header = False

    @property
    def _is_in_text(self) -> bool:
        return super()._is_in_text and not self._is_in_header

    def _markers(self) -> list[str]:
        if self._options.has_enforced_text and self._has_text:
            return []
        return [*self._CONTROLS, *([self._RECIPIENT] if self._start_markers and not self.is_thinking else [])]

    def _pass(self, marker: str) -> None:
        self._is_in_header = True

    def _read_to_marker(self, delta: Delta, ending: str) -> bool:
        if not self._is_in_header:
            return super()._read_to_marker(delta, ending)
        headers, has_ended, body = self._held.partition("<|message|>")
        if not has_ended and not ending:
            return False
        header = headers.rpartition("<|end|>")[2]
        self._is_in_header = False
        if self._start_markers and self._RECIPIENT in header:
            self._held = header[header.index(self._RECIPIENT) :] + has_ended + body
            self._is_calling = True
            self.is_thinking = False
            return False
        if not has_ended and ending == "stop":  # The model has left out <|message|>.
            body = re.sub(r"(?s).*<\|\w+\|>(?:assistant|analysis|commentary|final|json)?[?:]?", "", header)
        self._held = body
        if header.strip():
            self.is_thinking = header.rpartition("<|channel|>")[2].lstrip().startswith("analysis")
        self._follows_marker = not self._has_text
        return True


def output_parser_for(options: ParserOptions) -> OutputParser:
    return (
        HarmonyParser(options)
        if options.output_format and options.output_format.reasoning_parser == CHANNELS
        else OutputParser(options)
    )
