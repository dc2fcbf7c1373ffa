"""How each family of models writes its tool calls. A chat template shows which way is its model's."""

import re
from dataclasses import dataclass, field
from typing import Any

from bitmill.text.lark import Lark
from bitmill.text.notations import Arguments, Gemma, Json, Notation, Python, Tagged
from bitmill.text.tools import NAME, Tools

Call = tuple[str, Arguments]
_ENVELOPE = '{"name": "NAME", "arguments": ARGUMENTS}'


@dataclass(frozen=True)
class Dialect:
    signs: tuple[str, ...]  # A template has all of these.
    openings: tuple[str, ...]  # Any of these ends an answer's text, and begins its calls.
    call: str
    # A pattern for a call up to its arguments, with the name as its group. With none, both are in a JSON object.
    head: str = ""
    notation: Notation = field(default_factory=Json)
    before: str = ""
    between: str | None = "\n"  # None if there is only ever one call.
    after: str = ""
    debris: tuple[str, ...] = ()  # What else stands around calls, and is no part of the text.

    def write(self, calls: list[Call]) -> str:
        start, middle, end = re.split("NAME|ARGUMENTS", self.call)
        each = (f"{start}{name}{middle}{self.notation.write(arguments)}{end}" for name, arguments in calls)
        return self.before + (self.between or "").join(each) + self.after

    def grammar(self, lark: Lark, tools: Tools, *, after_text: bool = False) -> str:
        """With `after_text`, the calls follow any text, and begin at its first opening."""
        start, middle, end = re.split("NAME|ARGUMENTS", self.call)
        schemas = tools.schemas
        rest = lark.one_of(
            f"{lark.literal(name + middle)} {self.notation.grammar(lark, schemas[name])} {lark.literal(end)}"
            for name in tools.required or schemas
        )
        more = f"({lark.literal(self.between + start)} {rest})*" if tools.several and self.between is not None else ""
        first = self.before + start
        starts = (f"{lark.until(each)} {lark.literal(first.split(each, 1)[-1])}" for each in self.openings)
        return f"{lark.one_of(starts) if after_text else lark.literal(first)} {rest} {more} {lark.literal(self.after)}"

    def read(self, text: str, tools: Tools) -> tuple[list[Call], str]:
        """The calls, and any text beside them. What does not parse stays text."""
        calls = []
        gaps = []
        end = position = 0
        head = re.compile(self.head or r"(?=\{)", re.DOTALL)
        while position < len(text) and (found := head.search(text, position)):
            try:
                call, position = self._call_at(found, tools)
            except (ValueError, RecursionError):
                position = found.end() + 1
            else:
                calls.append(call)
                gaps.append(text[end : found.start()])
                end = position
        return calls, "\n".join(filter(None, map(self._bare, [*gaps, text[end:]]))) if calls else text

    def _call_at(self, head: re.Match[str], tools: Tools) -> tuple[Call, int]:
        name: Any = head[1] if self.head else None
        arguments, end = self.notation.read(head.string, head.end(), tools.schemas.get(name, {}))
        if not self.head:
            name = arguments.get("name")
            arguments = arguments.get(
                "arguments", arguments.get("parameters", {} if name in [*tools.schemas] else None)
            )
        if isinstance(arguments, str):
            arguments, _ = Json().read(arguments, 0, {})
        if not isinstance(name, str) or not isinstance(arguments, dict):
            raise ValueError("this is no call")
        if self._closing and not head.string[end:].lstrip().startswith(self._closing):
            raise ValueError("this call was cut short")
        return (name, arguments), end

    @property
    def _closing(self) -> str:
        """Tagged arguments have no end of their own."""
        return self.call.partition("ARGUMENTS")[2].split()[0] if isinstance(self.notation, Tagged) else ""

    def _bare(self, gap: str) -> str:
        around = [*re.split("NAME|ARGUMENTS", self.call)[::2], self.before, self.between or "", self.after]
        words = {*self.openings, *self.debris, *re.findall(r"<[^<>]+>|```|[\[\],)]", " ".join(around))}
        frame = "|".join(map(re.escape, sorted(words, key=len, reverse=True)))
        return re.sub(rf"\A(?:{frame}|\s)+|(?:{frame}|\s)+\Z", "", gap)


HERMES = Dialect(("<tool_call>",), ("<tool_call>",), f"<tool_call>\n{_ENVELOPE}\n</tool_call>")

_DEEPSEEK = {name: f"<\uff5ctool▁{name.replace(' ', '▁')}\uff5c>" for name in ("calls begin", "call begin", "sep")}
_DEEPSEEK |= {name: f"<\uff5ctool▁{name.replace(' ', '▁')}\uff5c>" for name in ("calls end", "call end")}


def _deepseek(sign: str, call: str, between: str) -> Dialect:
    begin, sep = _DEEPSEEK["call begin"], _DEEPSEEK["sep"]
    return Dialect(
        (sep, sign),
        (_DEEPSEEK["calls begin"],),
        f"{begin}{call.format(sep=sep)}{_DEEPSEEK['call end']}",
        rf"{begin}(?:function{sep}(?!\{{))?({NAME})(?:{sep}|\s*```json)",
        before=_DEEPSEEK["calls begin"],
        between=between,
        after=_DEEPSEEK["calls end"],
    )


def _glm(sign: str, newline: str) -> Dialect:
    notation = Tagged("<arg_key>", f"</arg_key>{newline}<arg_value>", f"</arg_value>{newline}")
    call = f"<tool_call>NAME{newline}ARGUMENTS</tool_call>"
    return Dialect((sign,), ("<tool_call>",), call, rf"<tool_call>\s*({NAME})", notation, between=newline)


def _listed(sign: str, opening: str, closing: str = "", *others: str) -> Dialect:
    debris = (opening.replace("<|", "<|/"), *(other.replace("<", "</") for other in others))
    return Dialect(
        (sign,), (opening, *others), _ENVELOPE, before=f"{opening}[", between=", ", after=f"]{closing}", debris=debris
    )


def _mistral(sign: str, middle: str) -> Dialect:
    head = rf"\[TOOL_CALLS\]\s*({NAME})(?:\[CALL_ID\]\w*)?\[ARGS\]"
    return Dialect((sign,), ("[TOOL_CALLS]",), f"[TOOL_CALLS]NAME{middle}ARGUMENTS", head, between="")


# The first that fits a template counts.
_DIALECTS = [
    Dialect(  # gpt-oss
        ("<|channel|>commentary",),
        ("<|channel|>commentary to=", "<|channel|>analysis to=", "to=functions."),
        "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS",
        rf"(?:<\|channel\|>\w+ )?to=functions\.({NAME}).{{0,64}}?<\|message\|>",
        between=None,
        debris=("<|end|>", "<|start|>assistant", "<|call|>"),
    ),
    Dialect(  # Gemma 4
        ("<|tool_call>",),
        ("<|tool_call>",),
        "<|tool_call>call:NAMEARGUMENTS<tool_call|>",
        rf"<\|tool_call>\s*call:({NAME})",
        Gemma(),
        between="",
        debris=("<|tool_response>",),
    ),
    Dialect(  # Qwen3-Coder, Qwen3.5 and later, Nemotron 3, LFM3
        ("<tool_call>", "<parameter="),
        ("<tool_call>", "<function="),
        "<tool_call>\n<function=NAME>\nARGUMENTS</function>\n</tool_call>",
        rf"<function=({NAME})>",
        Tagged("<parameter=", ">\n", "\n</parameter>\n"),
    ),
    _glm("</arg_key><arg_value>", ""),
    _glm("<arg_key>", "\n"),
    Dialect(  # LFM2
        ("<|tool_call_start|>",),
        ("<|tool_call_start|>",),
        "NAME(ARGUMENTS)",
        rf"({NAME})\(",
        Python(),
        before="<|tool_call_start|>[",
        between=", ",
        after="]<|tool_call_end|>",
    ),
    _deepseek("```json", "function{sep}NAME\n```json\nARGUMENTS\n```", "\n"),
    _deepseek("", "NAME{sep}ARGUMENTS", ""),
    _mistral("[ARGS]", "[ARGS]"),
    _listed("[TOOL_CALLS]", "[TOOL_CALLS]"),
    _listed("<TOOLCALL>", "<TOOLCALL>", "</TOOLCALL>"),  # Nemotron Nano 2
    _listed("<|tool_call|>", "<|tool_call|>", "", "<tool_call>"),  # Granite 3, Phi-4-mini
    HERMES,  # Qwen2.5 and 3, Granite 4, SmolLM3
    Dialect(  # Llama 3
        ("ipython", '"parameters"'),
        ("<|python_tag|>", '{"name"', '{"type": "function"'),
        '{"name": "NAME", "parameters": ARGUMENTS}',
        between=None,
        debris=(";", "<|eom_id|>"),
    ),
]


def dialect_of(template: str, tokens: str) -> Dialect | None:
    """A template that shows no calls may still have a vocabulary with tokens for them."""
    fitting = (each for text in (template, tokens) for each in _DIALECTS if all(sign in text for sign in each.signs))
    return next(fitting, None)
