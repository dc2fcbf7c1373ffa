"""The grammar of a whole answer: perhaps a thought, and then what the caller demands."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from bitmill.text.chat import Opening
from bitmill.text.conventions import Conventions
from bitmill.text.lark import ANY_TEXT, Lark
from bitmill.text.messages import plain_data
from bitmill.text.tools import Tools


class Grammar(NamedTuple):
    setting: str  # That asked for it.
    lark: str


def grammar_for(
    conventions: Conventions, vocabulary: int, opening: Opening | None, tools: Tools | None, schema: Any, regex: Any
) -> Grammar | None:
    """With tools that are not required, the answer is either calls or a text of the given form."""
    must_call = bool(tools and tools.required)
    is_free = schema is None and regex is None and not must_call
    if is_free and not (tools and tools.is_strict):
        return None
    if schema is not None and regex is not None:
        raise ValueError("Give json_schema or regex, but not both.")
    if not isinstance(schema, Mapping | None) or not isinstance(regex, str | None):
        raise TypeError("json_schema must be a dict, and regex a string.")
    asking = {"A strict tool": is_free, "tool_choice": must_call, "regex": schema is None, "json_schema": True}
    setting = next(name for name, asks in asking.items() if asks)
    lark = Lark(conventions.markers(vocabulary))
    style = conventions.template.style
    thoughts = style.thoughts if opening else None
    choices = []
    if not must_call:
        text = lark.regex(ANY_TEXT if regex is None else regex) if schema is None else lark.json(plain_data(schema))
        is_begun = opening and opening.begun
        choices.append(f"{lark.literal(thoughts.before_text if thoughts and not is_begun else '')} {text}")
    if tools:
        try:
            choices.append(style.dialect.grammar(lark, tools, after_text=is_free))
        except (TypeError, AttributeError) as error:
            raise ValueError(f"The parameters of a tool are not a valid JSON Schema: {error}") from None
    start = lark.one_of(choices)
    if thoughts and opening and (opening.is_thinking or opening.may_think):
        rest = f"{lark.until(thoughts.closing)} /\\n{{1,2}}/?"
        start = f"{rest} {start}" if opening.is_thinking else f"({lark.literal(thoughts.opening)} {rest})? {start}"
    return Grammar(setting, lark.grammar(start))
