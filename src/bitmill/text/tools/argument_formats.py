"""The formats in which models write a tool call's arguments. Each is read from text, and written as a grammar.

Whatever a format's grammar lets through, it reads back as the same arguments if told that they were `enforced`.
Otherwise it forgives the slips that models make.
"""

import abc
import ast
import json
import re
import sys
from dataclasses import dataclass
from typing import Any

from bitmill.text.grammars.lark import Lark
from bitmill.text.grammars.schema_grammars import PLAIN_KEY, JsonGrammar, is_bare_string
from bitmill.text.grammars.schemas import TYPES, Schema, alternatives, enforceable

Arguments = dict[str, Any]
_STRING = r'"(?:\\.|[^"\\])*"'
_LEXEME = re.compile(rf"""{_STRING}|'(?:\\.|[^'\\])*'|[^"']""", re.DOTALL)
_SPACE = re.compile(r"\s*")
# A bare string that looks like this would be read as a value of that type.
_LOOK_ALIKES = {
    "integer": "-?(0|[1-9][0-9]*)",
    "number": r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?",
    "boolean": "true|false",
    "null": "null",
    "array": r"(?s:\[.*\])",
    "object": r"(?s:\{.*\})",
    "string": '(?s:".*")',
}


def _no_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


def _finite(text: str) -> float:
    """JSON has no infinity to pass on, so 1e999 becomes the nearest float."""
    return min(max(float(text), -sys.float_info.max), sys.float_info.max)


_json = json.JSONDecoder(strict=False, parse_constant=_no_constant, parse_float=_finite)


class ArgumentFormat(abc.ABC):
    @property
    def tags(self) -> str:
        """Text that holds all of its markers."""
        return ""

    @abc.abstractmethod
    def read(self, text: str, start: int, schema: Schema, *, enforced: bool) -> tuple[Any, int]:
        """The arguments, and where they end. Raises ValueError if they do not parse."""

    @abc.abstractmethod
    def grammar(self, lark: Lark, schema: Schema, *, strict: bool) -> str: ...

    def write(self, arguments: Arguments) -> str:
        """Writes arguments, only for the templates that leave calls out, all of which take JSON or Python."""
        return json.dumps(arguments, ensure_ascii=False)


class JsonArguments(ArgumentFormat):
    def read(self, text: str, start: int, schema: Schema, *, enforced: bool) -> tuple[Any, int]:
        return _json.raw_decode(text, _after_space(text, start))

    def grammar(self, lark: Lark, schema: Schema, *, strict: bool) -> str:
        """A function takes no arguments but its own."""
        is_open = schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"} or "properties" not in schema
        rules = JsonGrammar(lark, schema if is_open else {"additionalProperties": False} | schema, strict=strict)
        return rules.value(rules.root)


class PythonArguments(ArgumentFormat):
    """city="Oslo", days=2"""

    _KEY = re.compile(rf"[\s,]*(?:([\w.-]+)|({_STRING}))\s*=")

    def read(self, text: str, start: int, schema: Schema, *, enforced: bool) -> tuple[Any, int]:
        arguments = {}
        while key := self._KEY.match(text, start):
            start = _end_of_value(text, key.end())
            arguments[key[1] or _json.decode(key[2])] = _literal(text[key.end() : start])
        if not (closing := re.compile(r"[\s,]*\)").match(text, start)):
            raise ValueError("the call is not closed")
        return arguments, closing.end() - 1

    def grammar(self, lark: Lark, schema: Schema, *, strict: bool) -> str:
        rules = JsonGrammar(lark, schema, strict=strict)
        return rules.arguments(", ", lambda key, own: f"{_key(lark, key, '=')} {rules.value(own)}")

    def write(self, arguments: Arguments) -> str:
        return ", ".join(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in arguments.items())


@dataclass(frozen=True)
class TaggedArguments(ArgumentFormat):
    """Strings stand bare between tags, so only the schema tells "12" from 12."""

    before_key: str
    before_value: str
    after_value: str
    after_call: str
    next_call: str  # A pattern for the start of another call.

    @property
    def tags(self) -> str:
        return f"{self.before_key}NAME{self.before_value}{self.after_value}"

    def write(self, arguments: Arguments) -> str:
        texts = (
            value if isinstance(value, str) else json.dumps(value, ensure_ascii=False) for value in arguments.values()
        )
        members = zip(arguments, texts, strict=True)
        return "".join(f"{self.before_key}{key}{self.before_value}{text}{self.after_value}" for key, text in members)

    def read(self, text: str, start: int, schema: Schema, *, enforced: bool) -> tuple[Any, int]:
        if enforced:
            schema = enforceable(schema, strict=False)
            opening = rf"\s*{re.escape(self.before_key)}(.*?){re.escape(self.before_value)}"
        else:
            opening = rf"\s*{_loosely(self.before_key)}\s*([^\n<]+?)\s*{_loosely(self.before_value)}{self._newline}"
        arguments: Arguments = {}
        while key := re.compile(opening, re.DOTALL).match(text, start):
            choices = _choices_for(key[1], schema)
            if enforced:
                arguments[key[1]], start = self._enforced_value(text, key.end(), choices)
            else:
                unseen = _keys_of(schema) - {*arguments, key[1]}
                value, start = self._free_value(text, key.end(), unseen)
                arguments[key[1]] = _typed(value, choices)
        if not text.startswith(self.after_call.split()[0], _after_space(text, start)):
            raise ValueError("the call was cut short")
        return arguments, start

    def grammar(self, lark: Lark, schema: Schema, *, strict: bool) -> str:
        rules = JsonGrammar(lark, schema, strict=strict)

        def member(key: str | None, own: Any) -> str:
            if key is not None and self.before_value in key + self.before_value[:-1]:
                raise ValueError(f"In this model's way of calling tools, no argument can be named {key!r:.100}.")
            choices = rules.choices(own)
            unlike = [_LOOK_ALIKES[kind] for kind in _json_kinds(choices)]
            values = (
                rules.bare_string(each, self.after_value, unlike)
                if is_bare_string(each)
                else f"{rules.value(each)} {lark.literal(self.after_value)}"
                for each in choices
            )
            name = lark.regex(PLAIN_KEY) if key is None else lark.plain_text(key)
            return f"{lark.literal(self.before_key)} {name} {lark.literal(self.before_value)} {lark.one_of(values)}"

        return rules.arguments("", member)

    @property
    def _newline(self) -> str:
        return r"\n?" if self.before_value.endswith("\n") else ""

    def _enforced_value(self, text: str, start: int, choices: list[Schema]) -> tuple[Any, int]:
        end = text.index(self.after_value, start)
        bare = text[start:end]
        if not any(is_bare_string(each) and bare in each.get("enum", ()) for each in choices):
            try:
                value, stop = _json.raw_decode(text, start)
            except ValueError:
                pass
            else:
                if text.startswith(self.after_value, stop) and _is_of(value, _json_kinds(choices)):
                    return value, stop + len(self.after_value)
        return bare, end + len(self.after_value)

    def _free_value(self, text: str, start: int, unseen_keys: set[str]) -> tuple[str, int]:
        """A value may hold tags, so one ends it only where what follows shows that. Its own may be missing."""
        before_key = _loosely(self.before_key)
        keys = "|".join(map(re.escape, unseen_keys)) or "(?!)"
        endings = (
            rf"{_loosely(self.after_value)}(?=\s*(?:{before_key}|{re.escape(self.after_call.split()[0])}|\Z))",
            rf"(?={_loosely(self.after_call)}\s*(?:{self.next_call}|\Z))",
            rf"(?={before_key}(?:{keys}){_loosely(self.before_value)})",
        )
        ending = re.compile(rf"{self._newline}(?:{'|'.join(endings)})|(?P<broken>{self.next_call})").search(text, start)
        if not ending or ending["broken"]:
            raise ValueError("an argument is not closed")
        return text[start : ending.start()], ending.end()


class GemmaArguments(ArgumentFormat):
    """JSON with bare keys, and a token for a quotation mark: {city:<|"|>Oslo<|"|>,days:2}"""

    QUOTE = '<|"|>'
    _BARE_KEY = re.compile(r'[^"<{}\[\],:]+')

    @property
    def tags(self) -> str:
        return self.QUOTE

    def write(self, arguments: Any) -> str:
        match arguments:
            case str():
                return f"{self.QUOTE}{arguments}{self.QUOTE}"
            case list():
                return f"[{','.join(map(self.write, arguments))}]"
            case dict():
                return "{" + ",".join(f"{key}:{self.write(value)}" for key, value in arguments.items()) + "}"
        return json.dumps(arguments)

    def read(self, text: str, start: int, schema: Schema, *, enforced: bool) -> tuple[Any, int]:
        return self._value(text, start)

    def grammar(self, lark: Lark, schema: Schema, *, strict: bool) -> str:
        rules = _GemmaGrammar(lark, schema, strict=strict)
        return rules.value(rules.root)

    def _value(self, text: str, at: int) -> tuple[Any, int]:
        at = _after_space(text, at)
        if text.startswith(self.QUOTE, at):
            end = text.index(self.QUOTE, at + len(self.QUOTE))
            return text[at + len(self.QUOTE) : end], end + len(self.QUOTE)
        if not (closing := {"[": "]", "{": "}"}.get(text[at : at + 1])):
            return _json.raw_decode(text, at)
        items = []
        at = _after_space(text, at + 1)
        while not text.startswith(closing, at):
            item, at = self._member(text, at) if closing == "}" else self._value(text, at)
            items.append(item)
            at = _after_space(text, at)
            at = at if text.startswith(closing, at) else _after(",", text, at)
        return dict(items) if closing == "}" else items, at + 1

    def _member(self, text: str, at: int) -> tuple[tuple[str, Any], int]:
        bare = self._BARE_KEY.match(text, at)
        key, at = (bare[0].strip(), bare.end()) if bare else self._value(text, at)
        value, at = self._value(text, _after(":", text, _after_space(text, at)))
        return (str(key), value), at


class _GemmaGrammar(JsonGrammar):
    """What it leaves to llguidance is JSON, which is read too."""

    separator = ","

    def needs_own_rules(self, schema: Any) -> bool:
        return True

    def choice(self, schema: Schema) -> str:
        if is_bare_string(schema):
            return f"{self.lark.literal(GemmaArguments.QUOTE)} {self.bare_string(schema, GemmaArguments.QUOTE)}"
        return super().choice(schema)

    def member(self, key: str | None, schema: Any) -> str:
        return f"{_key(self.lark, key, ':')} {self.value(schema)}"


def _key(lark: Lark, key: str | None, sign: str) -> str:
    """Gives the grammar of a key, or of any key if None. One that is no plain word stands in quotes."""
    if key is None:
        return lark.regex(PLAIN_KEY + sign)
    return lark.plain_text((key if re.fullmatch(r"[\w.-]+", key) else json.dumps(key, ensure_ascii=False)) + sign)


def _loosely(tag: str) -> str:
    return r"\s*".join(map(re.escape, tag.split()))


def _after_space(text: str, at: int) -> int:
    space = _SPACE.match(text, at)
    return space.end() if space else at


def _after(sign: str, text: str, at: int) -> int:
    if not text.startswith(sign, at):
        raise ValueError(f"{sign} is missing")
    return _after_space(text, at + 1)


def _end_of_value(text: str, start: int) -> int:
    depth = 0
    for lexeme in _LEXEME.finditer(text, start):
        if not depth and lexeme[0] in ",)":
            return lexeme.start()
        depth += (lexeme[0] in "([{") - (lexeme[0] in ")]}")
    raise ValueError("an argument is not closed")


def _literal(text: str) -> Any:
    try:
        return _json.decode(text)
    except ValueError:
        try:
            return _json.decode(json.dumps(ast.literal_eval(_LEXEME.sub(_on_one_line, text.strip()))))
        except (SyntaxError, TypeError, MemoryError) as error:
            raise ValueError(str(error)) from None


def _on_one_line(lexeme: re.Match[str]) -> str:
    """Models break lines inside quotes, which Python does not allow."""
    return lexeme[0].replace("\n", "\\n") if len(lexeme[0]) > 1 else lexeme[0]


def _properties_of(schema: Schema) -> Schema:
    return properties if isinstance(properties := schema.get("properties"), dict) else {}


def _keys_of(root: Schema) -> set[str]:
    return {key for each in alternatives(root, root) for key in _properties_of(each)}


def _choices_for(key: str, root: Schema) -> list[Schema]:
    """Returns the alternatives of one argument's schema."""
    objects = alternatives(root, root)
    listed = [_properties_of(each)[key] for each in objects if key in _properties_of(each)]
    return alternatives({"anyOf": listed or [each.get("additionalProperties") or {} for each in objects]}, root)


def is_text(key: str, root: Schema) -> bool:
    """Returns whether an argument can only be a string, or null."""
    return all(each.get("type") in ("string", "null") for each in _choices_for(key, root))


def _json_kinds(choices: list[Schema]) -> list[str]:
    """Returns the types that an argument may have when it is written as JSON."""
    kinds = [each.get("type") for each in choices if not is_bare_string(each)]
    return [kind for kind in _LOOK_ALIKES if kind in kinds or None in kinds]


def _is_of(value: Any, kinds: list[Any]) -> bool:
    return TYPES[type(value)] in kinds or (type(value) is int and "number" in kinds)


def _typed(text: str, choices: list[Schema]) -> Any:
    """Reads a value that stands bare. Where a string is allowed, it is one unless it spells another allowed type."""
    kinds = [each.get("type") for each in choices]
    if set(kinds) == {"string"} or any(
        each.get("type") == "string" and text in each.get("enum", ()) for each in choices
    ):
        return text
    try:
        value = _literal(text)
    except ValueError:
        return text
    return value if "string" not in kinds or (not isinstance(value, str) and _is_of(value, kinds)) else text
