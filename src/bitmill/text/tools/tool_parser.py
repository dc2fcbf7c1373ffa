"""The tool parsers: how each family writes its tool calls. A chat template shows which is its model's."""

import functools
import re
from dataclasses import dataclass, field
from typing import Any

from bitmill.text.grammars.lark import Lark
from bitmill.text.tools.argument_formats import (
    ArgumentFormat,
    Arguments,
    GemmaArguments,
    JsonArguments,
    PythonArguments,
    TaggedArguments,
)
from bitmill.text.tools.definitions import NAME, Tools

ParsedCall = tuple[str, Arguments]
_ENVELOPE = '{"name": "NAME", "arguments": ARGUMENTS}'


@dataclass(frozen=True)
class ToolParser:
    signs: tuple[str, ...]  # A template has all of these.
    start_markers: tuple[str, ...]  # Any of these ends an answer's text, and begins its calls.
    call: str
    # A pattern for a call up to its arguments, with the name as its group. With none, both are in a JSON object.
    head: str = ""
    argument_format: ArgumentFormat = field(default_factory=JsonArguments)
    before: str = ""
    between: str | None = "\n"  # None if there is only ever one call.
    after: str = ""
    debris: tuple[str, ...] = ()  # What else stands around calls, and is no part of the text.

    def write(self, calls: list[ParsedCall]) -> str:
        start, middle, end = re.split("NAME|ARGUMENTS", self.call)
        each = (f"{start}{name}{middle}{self.argument_format.write(arguments)}{end}" for name, arguments in calls)
        return self.before + (self.between or "").join(each) + self.after

    def grammar(self, lark: Lark, tools: Tools, text: str | None = None) -> str:
        """With the terminal `text`, the calls follow such a text, and begin at its first opening."""
        start, middle, end = re.split("NAME|ARGUMENTS", self.call)

        def named(name: str) -> str:
            arguments = self.argument_format.grammar(lark, tools.schemas[name], strict=name in tools.strict)
            return f"{lark.literal(name + middle)} {arguments} {lark.literal(end)}"

        rest = lark.one_of(map(named, tools.required or tools.schemas))
        more = f"({lark.literal(self.between + start)} {rest})*" if tools.several and self.between is not None else ""
        first = self.before + start
        opening = lark.literal(first)
        if text:
            starts = (
                f"{lark.until(each, text)} {lark.literal(first.split(each, 1)[-1])}" for each in self.start_markers
            )
            opening = lark.one_of(starts)
        return f"{opening} {rest} {more} {lark.literal(self.after)}"

    def read(self, text: str, tools: Tools, *, enforced: bool = False) -> tuple[list[ParsedCall], str]:
        """The calls, and any text beside them. What does not parse stays text, without its markers."""
        calls = []
        gaps = []
        end = position = 0
        is_in_broken_call = False
        head = re.compile(self.head or r"(?=\{)", re.DOTALL)
        while position < len(text) and (found := head.search(text, position)):
            position = found.start() + max(len(found[0]), 1)
            if is_in_broken_call and not self._may_start_at(found):
                continue
            try:
                call, position = self._call_at(found, tools, enforced)
            except (ValueError, RecursionError):
                is_in_broken_call = True
            else:
                calls.append(call)
                gaps.append(text[end : found.start()])
                end = position
                is_in_broken_call = False
        rest = "\n".join(filter(None, map(self._bare, [*gaps, text[end:]]))) if calls else text
        return calls, self._without_markers(rest)

    @functools.cached_property
    def markers(self) -> list[str]:
        """The tags that it writes calls with. One that holds a name has NAME in its place."""
        written = " ".join(
            [self.before, self.call, self.after, self.argument_format.tags, *self.start_markers, *self.debris]
        )
        return list(dict.fromkeys(re.findall(r"<[^<>\s]+>|\[[A-Z_]+\]", written)))

    def _may_start_at(self, head: re.Match[str]) -> bool:
        """What looks like a call within a broken one's arguments is none. The next follows a marker or a whole call."""
        before = head.string[max(head.start() - 64, 0) : head.start()]
        start_markers = "|".join(map(re.escape, self.start_markers))
        return head[0].startswith(("<", "[", "to=")) or bool(
            re.search(rf"(?:{start_markers}|[}})]\s*[,;])[\s\[]*\Z", before)
        )

    def _without_markers(self, text: str) -> str:
        patterns = [re.escape(each).replace("NAME", r"(?P<name>[^<>\n]*)") for each in self.markers]
        for pattern in patterns:
            text = re.sub(pattern, _in_place_of_marker, text)
        return text

    def _call_at(self, head: re.Match[str], tools: Tools, enforced: bool) -> tuple[ParsedCall, int]:
        name: Any = head[1] if self.head else None
        arguments, end = self.argument_format.read(
            head.string, head.end(), tools.schemas.get(name, {}), enforced=enforced
        )
        if not self.head:
            name = arguments.get("name")
            arguments = arguments.get(
                "arguments", arguments.get("parameters", {} if name in [*tools.schemas] else None)
            )
        if isinstance(arguments, str):
            arguments, _ = JsonArguments().read(arguments, 0, {}, enforced=False)
        if not isinstance(name, str) or not isinstance(arguments, dict):
            raise ValueError("this is no call")
        return (name, arguments), end

    def _bare(self, gap: str) -> str:
        around = [*re.split("NAME|ARGUMENTS", self.call)[::2], self.before, self.between or "", self.after]
        words = {*self.start_markers, *self.debris, *re.findall(r"<[^<>]+>|```|[\[\],)]", " ".join(around))}
        frame = "|".join(map(re.escape, sorted(words, key=len, reverse=True)))
        return re.sub(rf"\A(?:{frame}|\s)+|(?:{frame}|\s)+\Z", "", gap)


def _in_place_of_marker(marker: re.Match[str]) -> str:
    """Returns any name that a marker holds, or a space if the words on its sides would join."""
    sides = marker.string[marker.start() - 1 : marker.start()] + marker.string[marker.end() : marker.end() + 1]
    return marker.groupdict().get("name", " " if len(sides) == 2 and sides.isalnum() else "")


HERMES = ToolParser(("<tool_call>",), ("<tool_call>",), f"<tool_call>\n{_ENVELOPE}\n</tool_call>")

_DEEPSEEK = {name: f"<\uff5ctool▁{name.replace(' ', '▁')}\uff5c>" for name in ("calls begin", "call begin", "sep")}
_DEEPSEEK |= {name: f"<\uff5ctool▁{name.replace(' ', '▁')}\uff5c>" for name in ("calls end", "call end")}


def _deepseek(sign: str, call: str, between: str) -> ToolParser:
    begin, sep = _DEEPSEEK["call begin"], _DEEPSEEK["sep"]
    return ToolParser(
        (sep, sign),
        (_DEEPSEEK["calls begin"],),
        f"{begin}{call.format(sep=sep)}{_DEEPSEEK['call end']}",
        rf"{begin}(?:function{sep}(?!\{{))?({NAME})(?:{sep}|\s*```json)",
        before=_DEEPSEEK["calls begin"],
        between=between,
        after=_DEEPSEEK["calls end"],
    )


def _glm(sign: str, newline: str) -> ToolParser:
    next_call = rf"<tool_call>\s*{NAME}\s*(?:<arg_key>|</tool_call>)"
    argument_format = TaggedArguments(
        "<arg_key>", f"</arg_key>{newline}<arg_value>", f"</arg_value>{newline}", "</tool_call>", next_call
    )
    call = f"<tool_call>NAME{newline}ARGUMENTS</tool_call>"
    return ToolParser((sign,), ("<tool_call>",), call, rf"<tool_call>\s*({NAME})", argument_format, between=newline)


def _listed(sign: str, opening: str, closing: str = "", *others: str) -> ToolParser:
    debris = (opening.replace("<|", "<|/"), *(other.replace("<", "</") for other in others))
    return ToolParser(
        (sign,), (opening, *others), _ENVELOPE, before=f"{opening}[", between=", ", after=f"]{closing}", debris=debris
    )


def _mistral(sign: str, middle: str) -> ToolParser:
    head = rf"\[TOOL_CALLS\]\s*({NAME})(?:\[CALL_ID\]\w*)?\[ARGS\]"
    return ToolParser(
        (sign,), ("[TOOL_CALLS]",), f"[TOOL_CALLS]NAME{middle}ARGUMENTS", head, between="", debris=("[CALL_ID]",)
    )


# The first that fits a template counts.
_TOOL_PARSERS = [
    ToolParser(  # gpt-oss
        ("<|channel|>commentary",),
        ("<|channel|>commentary to=", "<|channel|>analysis to=", "to=functions."),
        "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS",
        rf"(?:<\|channel\|>\w+ )?to=functions\.({NAME}).{{0,64}}?<\|message\|>",
        between=None,
        debris=("<|end|>", "<|start|>assistant", "<|call|>"),
    ),
    ToolParser(  # Gemma 4
        ("<|tool_call>",),
        ("<|tool_call>",),
        "<|tool_call>call:NAMEARGUMENTS<tool_call|>",
        rf"<\|tool_call>\s*call:({NAME})",
        GemmaArguments(),
        between="",
        debris=("<|tool_response>",),
    ),
    ToolParser(  # Qwen3-Coder, Qwen3.5 and later, Nemotron 3, LFM3
        ("<tool_call>", "<parameter="),
        ("<tool_call>", "<function="),
        "<tool_call>\n<function=NAME>\nARGUMENTS</function>\n</tool_call>",
        rf"<function=({NAME})>",
        TaggedArguments(
            "<parameter=", ">\n", "\n</parameter>\n", "</function>\n</tool_call>", r"<tool_call>\s*<function="
        ),
    ),
    _glm("</arg_key><arg_value>", ""),
    _glm("<arg_key>", "\n"),
    ToolParser(  # LFM2
        ("<|tool_call_start|>",),
        ("<|tool_call_start|>",),
        "NAME(ARGUMENTS)",
        rf"({NAME})\(",
        PythonArguments(),
        before="<|tool_call_start|>[",
        between=", ",
        after="]<|tool_call_end|>",
    ),
    ToolParser(  # OLMo 3
        ("<function_calls>",),
        ("<function_calls>",),
        "NAME(ARGUMENTS)",
        rf"({NAME})\(",
        PythonArguments(),
        before="<function_calls>",
        after="</function_calls>",
    ),
    ToolParser(  # Kimi K2
        ("<|tool_call_argument_begin|>",),
        ("<|tool_calls_section_begin|>",),
        "<|tool_call_begin|>functions.NAME:0<|tool_call_argument_begin|>ARGUMENTS<|tool_call_end|>",
        r"<\|tool_call_begin\|>\s*(?:functions\.)?([\w.-]{1,128})(?::\d+)?\s*<\|tool_call_argument_begin\|>",
        before="<|tool_calls_section_begin|>",
        between="",
        after="<|tool_calls_section_end|>",
    ),
    _deepseek("```json", "function{sep}NAME\n```json\nARGUMENTS\n```", "\n"),
    _deepseek("", "NAME{sep}ARGUMENTS", ""),
    _mistral("[ARGS]", "[ARGS]"),
    _listed("[TOOL_CALLS]", "[TOOL_CALLS]"),
    _listed("<TOOLCALL>", "<TOOLCALL>", "</TOOLCALL>"),  # Nemotron Nano 2
    _listed("<|tool_call|>", "<|tool_call|>", "", "<tool_call>"),  # Granite 3, Phi-4-mini
    HERMES,  # Qwen2.5 and 3, Granite 4, SmolLM3
    ToolParser(  # Llama 3
        ("ipython", '"parameters"'),
        ("<|python_tag|>", '{"name"', '{"type": "function"'),
        '{"name": "NAME", "parameters": ARGUMENTS}',
        between=None,
        debris=(";", "<|eom_id|>"),
    ),
]


def tool_parser_for(template: str, tokens: str) -> ToolParser | None:
    """A template that shows no calls may still have a vocabulary with tokens for them."""
    fitting = (
        each for text in (template, tokens) for each in _TOOL_PARSERS if all(sign in text for sign in each.signs)
    )
    return next(fitting, None)
