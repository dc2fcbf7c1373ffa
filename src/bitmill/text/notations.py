"""The ways in which models spell a call's arguments. Each is read from text, and written as a grammar."""

import abc
import ast
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from bitmill.text.lark import Lark
from bitmill.text.tools import Schema

Arguments = dict[str, Any]

_ANNOTATIONS = {"title", "description", "default", "examples", "format", "deprecated", "$schema", "$id", "$comment"}
_OF_OBJECTS = {"type", "properties", "required", "additionalProperties", "$defs", "definitions"}
_OF_STRINGS = {"type", "enum", "const", "minLength", "maxLength", "pattern"}
_DEEPEST = 16
_LEXEME = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|[^"']""", re.DOTALL)


def _no_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


_json = json.JSONDecoder(strict=False, parse_constant=_no_constant)


class Notation(abc.ABC):
    @abc.abstractmethod
    def read(self, text: str, start: int, schema: Schema) -> tuple[Any, int]:
        """The arguments, and where they end. Raises ValueError if they do not parse."""

    @abc.abstractmethod
    def grammar(self, lark: Lark, schema: Schema) -> str: ...

    def write(self, arguments: Arguments) -> str:
        """Only for the templates that leave calls out, all of which take JSON or Python."""
        return json.dumps(arguments, ensure_ascii=False)


class Json(Notation):
    def read(self, text: str, start: int, schema: Schema) -> tuple[Any, int]:
        return _json.raw_decode(text, len(text) - len(text[start:].lstrip()))

    def grammar(self, lark: Lark, schema: Schema) -> str:
        """A function takes no arguments but its own."""
        is_open = schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"} or "properties" not in schema
        return lark.json(schema if is_open else {"additionalProperties": False} | schema)


class Python(Notation):
    """city="Oslo", days=2"""

    def read(self, text: str, start: int, schema: Schema) -> tuple[Any, int]:
        arguments = {}
        while key := re.compile(r"[\s,]*([\w.-]+)\s*=").match(text, start):
            start = _end_of_value(text, key.end())
            arguments[key[1]] = _literal(text[key.end() : start])
        if not text[start:].lstrip().startswith(")"):
            raise ValueError("the call is not closed")
        return arguments, start

    def grammar(self, lark: Lark, schema: Schema) -> str:
        return _members(lark, schema, ", ", lambda key, own: f"{lark.literal(f'{key}=')} {lark.json(own)}")

    def write(self, arguments: Arguments) -> str:
        return ", ".join(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in arguments.items())


@dataclass(frozen=True)
class Tagged(Notation):
    """Strings stand bare between tags, so only the schema tells "12" from 12."""

    before_key: str
    before_value: str
    after_value: str

    def read(self, text: str, start: int, schema: Schema) -> tuple[Any, int]:
        first, middle, last = (_loosely(tag) for tag in (self.before_key, self.before_value, self.after_value))
        newline = r"\n?" if self.before_value.endswith("\n") else ""
        member = re.compile(rf"\s*{first}(.+?){middle}{newline}(.*?){newline}{last}", re.DOTALL)
        arguments = {}
        while found := member.match(text, start):
            arguments[found[1].strip()] = _typed(found[2], _property(schema, found[1].strip()))
            start = found.end()
        if text[start:].lstrip().startswith(self.before_key):
            raise ValueError("an argument is not closed")
        return arguments, start

    def grammar(self, lark: Lark, schema: Schema) -> str:
        def value(schema: Schema) -> str:
            if _is_string(schema):
                return _string(lark, schema, self.after_value)
            return f"{lark.json(schema)} {lark.literal(self.after_value)}"

        def member(key: str, own: Schema) -> str:
            choices = lark.one_of(map(value, _alternatives(own)))
            return f"{lark.literal(f'{self.before_key}{key}{self.before_value}')} {choices}"

        return _members(lark, schema, "", member)


class Gemma(Notation):
    """JSON with bare keys, and a token for a quotation mark: {city:<|"|>Oslo<|"|>,days:2}"""

    _QUOTE = '<|"|>'

    def read(self, text: str, start: int, schema: Schema) -> tuple[Any, int]:
        stop = text.index("<tool_call|>", start)
        parts = text[start:stop].split(self._QUOTE)
        parts[1::2] = map(json.dumps, parts[1::2])
        bare_key = r'("(?:\\.|[^"\\])*")|(?<=[{,])\s*([^"{}\[\],:]+?)\s*(?=:)'
        return _json.decode(re.sub(bare_key, lambda found: found[1] or json.dumps(found[2]), "".join(parts))), stop

    def grammar(self, lark: Lark, schema: Schema, depth: int = 0) -> str:
        if depth > _DEEPEST:
            raise _unenforceable("a $ref that leads back to itself")
        return lark.one_of(self._value(lark, each, depth + 1) for each in _alternatives(schema))

    def _value(self, lark: Lark, schema: Schema, depth: int) -> str:
        def member(key: str, own: Schema) -> str:
            return f"{lark.literal(f'{key}:')} {self.grammar(lark, own, depth)}"

        if _is_string(schema):
            return f"{lark.literal(self._QUOTE)} {_string(lark, schema, self._QUOTE)}"
        if schema.get("type") == "object":
            return f'"{{" {_members(lark, schema, ",", member)} "}}"'
        if schema.get("type") != "array":
            return lark.json(schema)
        _require_only({"type", "items", "minItems", "maxItems"}, schema)
        item = self.grammar(lark, _with_definitions(schema.get("items", {}), schema), depth)
        fewest, most = int(schema.get("minItems", 0)), schema.get("maxItems")
        more = f"{{{max(fewest - 1, 0)},{'' if most is None else int(most) - 1}}}"
        items = item if most == 1 else f'{item} ("," {item}){more}'
        return '"[]"' if most == 0 else f'"[" ({items}){"" if fewest else "?"} "]"'


# Reading


def _loosely(tag: str) -> str:
    return r"\s*".join(map(re.escape, tag.split()))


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


def _typed(text: str, schema: Schema) -> Any:
    kinds = {"string" if _is_string(each) else each.get("type") for each in _alternatives(schema)}
    try:
        value = text if kinds == {"string"} else _literal(text)
    except ValueError:
        return text
    own = {bool: {"boolean"}, int: {"integer", "number"}, float: {"number"}, list: {"array"}, dict: {"object"}}
    return (
        value if "string" not in kinds or kinds & own.get(type(value), {"null"} if value is None else set()) else text
    )


# Schemas


def _with_definitions(schema: Any, root: Schema) -> Schema:
    """A part of a schema that can stand alone."""
    own = schema if isinstance(schema, dict) else {}
    return {key: root[key] for key in ("$defs", "definitions") if key in root} | own


def _property(schema: Schema, key: str) -> Schema:
    properties = schema.get("properties")
    return _with_definitions(properties.get(key) if isinstance(properties, dict) else None, schema)


def _alternatives(schema: Schema, depth: int = 0) -> Iterator[Schema]:
    """Each has one type, or none that is stated."""
    rest = {key: value for key, value in schema.items() if key not in ("$ref", "anyOf")}
    reference = re.fullmatch(r"#/(\$defs|definitions)/([^/]+)", str(schema.get("$ref")))
    if depth > _DEEPEST:
        yield schema
    elif (
        reference and isinstance(named := schema.get(reference[1]), dict) and isinstance(named.get(reference[2]), dict)
    ):
        yield from _alternatives(named[reference[2]] | rest, depth + 1)
    elif isinstance(choices := schema.get("anyOf"), list):
        for choice in choices:
            yield from _alternatives(rest | _with_definitions(choice, schema), depth + 1)
    elif isinstance(schema.get("type"), list):
        yield from (schema | {"type": str(kind)} for kind in schema["type"])
    else:
        yield schema | {"type": str(schema["type"])} if "type" in schema else schema


def _is_string(schema: Schema) -> bool:
    values = schema.get("enum", [schema.get("const")])
    return schema.get("type") == "string" or (isinstance(values, list) and all(isinstance(v, str) for v in values))


def _string(lark: Lark, schema: Schema, closing: str) -> str:
    _require_only(_OF_STRINGS, schema)
    if values := [schema["const"]] if "const" in schema else schema.get("enum"):
        return lark.one_of(lark.literal(value + closing) for value in values if isinstance(value, str))
    if "pattern" not in schema:
        return lark.until(closing, f"(?s:.{{{int(schema.get('minLength', 0))},{schema.get('maxLength', '')}}})")
    _require_only({"type", "pattern"}, schema)
    pattern = str(schema["pattern"])
    return lark.until(closing, f"(?:{pattern.removeprefix('^').removesuffix('$')})")


def _members(lark: Lark, schema: Schema, separator: str, member: Callable[[str, Schema], str]) -> str:
    """In the schema's order. The rules are made from the last back: for what follows a member, and for a start."""
    _require_only(_OF_OBJECTS, schema)
    required = schema.get("required", [])
    following = starting = '""'
    for key in reversed(dict.fromkeys([*schema.get("properties", {}), *required])):
        own = lark.rule(member(key, _property(schema, key)))
        starting = lark.one_of([f"{own} {following}", *([] if key in required else [starting])])
        following = lark.rule(f"({lark.literal(separator)} {own}){'' if key in required else '?'} {following}")
    return starting


def _require_only(keywords: set[str], schema: Schema) -> None:
    if others := schema.keys() - keywords - _ANNOTATIONS - {"$defs", "definitions"}:
        raise _unenforceable(f"the keyword {min(others)}")


def _unenforceable(what: str) -> ValueError:
    return ValueError(f"In this model's way of calling tools, {what} cannot be enforced. Leave it out, or use 'auto'.")
