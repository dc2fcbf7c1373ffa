"""Runs a parsed template. Its values are plain data, and it reaches nothing else."""

import json
import operator
import re
from collections import ChainMap
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

from bitmill.text.templates.go.parser import Action, Chain, Function, Literal, Node, Operand, Pipeline

_Scope = ChainMap[str, Any]  # The dot is the variable ".".


class Struct(dict[str, Any]):
    """A value with fields, which prints as its JSON."""

    def __init__(self, as_json: Any, **fields: Any) -> None:
        super().__init__(fields)
        self.as_json = as_json


class JsonList(list[Any]):
    """A list that prints as JSON, and as null if it is empty."""


class Names(list[str]):
    """A list that prints as its item, if it has only one."""


class _Jump(Exception):
    """A `break` or a `continue`."""


def to_json(value: Any) -> str:
    """As Go writes it: without spaces, with a map's keys in order, and safe for HTML."""

    def plain(each: Any) -> Any:
        if isinstance(each, Struct):
            return {key: plain(item) for key, item in each.as_json.items()}
        if isinstance(each, dict):
            return {key: plain(each[key]) for key in sorted(each)}
        if isinstance(each, JsonList) and not each:
            return None
        if isinstance(each, list):
            return each[0] if isinstance(each, Names) and len(each) == 1 else list(map(plain, each))
        return int(each) if isinstance(each, float) and each.is_integer() else each

    text = json.dumps(plain(value), ensure_ascii=False, separators=(",", ":"))
    return re.sub("[<>&\u2028\u2029]", lambda found: f"\\u{ord(found[0]):04x}", text)


def printed(value: Any) -> str:
    match value:
        case str() | Names([_]):
            return "".join(value)
        case None:
            return "<no value>"
        case Struct() | JsonList() | bool() | int() | float():
            return to_json(value)
        case dict():
            return f"map[{' '.join(f'{key}:{printed(value[key])}' for key in sorted(value))}]"
    return f"[{' '.join(map(printed, value))}]"


def _print(*values: Any) -> str:
    """A space parts two values if neither is a string."""
    texts = [isinstance(each, str) for each in values]
    return "".join(" " * (i > 0 and not any(texts[i - 1 : i + 1])) + printed(each) for i, each in enumerate(values))


def _printf(form: str, *values: Any) -> str:
    left = iter(values)
    verbs: dict[str, Callable[[], str]] = dict.fromkeys("svdt", lambda: printed(next(left)))
    verbs |= {"%": lambda: "%", "q": lambda: json.dumps(printed(next(left)), ensure_ascii=False)}
    return re.sub("%(.)", lambda verb: verbs[verb[1]](), form)


def _item(collection: Any, key: Any) -> Any:
    return collection.get(key) if isinstance(collection, dict) else collection[key]


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("ne", "lt", "le", "gt", "ge")},
    "eq": lambda value, *others: value in others,
    "not": operator.not_,
    "len": lambda value: len(value or ()),
    "index": lambda collection, *keys: reduce(_item, keys, collection),
    "slice": lambda items, start=0, stop=None: type(items)(items[start:stop]),
    "print": _print,
    "println": lambda *values: " ".join(map(printed, values)) + "\n",
    "printf": _printf,
    "json": to_json,
}


class Interpreter:
    def __init__(self, nodes: list[Node], functions: Mapping[str, Callable[..., Any]]) -> None:
        self._nodes = nodes
        self._functions = {**_FUNCTIONS, **functions}
        self._defined = {each.name: each.body for each in nodes if isinstance(each, Action) and each.body and each.name}

    def render(self, dot: Any) -> str:
        parts: list[str] = []
        self._run(self._nodes, ChainMap({".": dot, "$": dot}), parts)
        return "".join(parts)

    def _run(self, nodes: list[Node], scope: _Scope, out: list[str]) -> None:
        for node in nodes:
            match node:
                case str():
                    out.append(node)
                case Action("break" | "continue"):
                    raise _Jump(node.keyword)
                case Action("", pipeline):
                    value = self._assigned(pipeline, scope)
                    out.append("" if pipeline.variables else printed(value))
                case Action("if" | "with", pipeline):
                    value = self._assigned(pipeline, inner := scope.new_child())
                    if value and node.keyword == "with":
                        inner["."] = value
                    self._run(node.body if value else node.otherwise, inner, out)
                case Action("range"):
                    self._loop(node, scope, out)
                case Action("template" | "block", pipeline):
                    dot = self._value(pipeline, scope)
                    self._run(self._defined[node.name], ChainMap({".": dot, "$": dot}), out)

    def _loop(self, loop: Action, scope: _Scope, out: list[str]) -> None:
        items = self._value(loop.pipeline, scope) or []
        items = range(items) if isinstance(items, int) else items
        for key, item in sorted(items.items()) if isinstance(items, dict) else enumerate(items):
            named = dict(zip(reversed(loop.pipeline.variables), (item, key), strict=False))
            try:
                self._run(loop.body, scope.new_child(named | {".": item}), out)
            except _Jump as jump:
                if jump.args == ("break",):
                    break
        if not items:
            self._run(loop.otherwise, scope.new_child(), out)

    def _assigned(self, pipeline: Pipeline, scope: _Scope) -> Any:
        value = self._value(pipeline, scope)
        for name in pipeline.variables:
            owner = scope if pipeline.declares else next(each for each in scope.maps if name in each)
            owner[name] = value
        return value

    def _value(self, pipeline: Pipeline, scope: _Scope) -> Any:
        piped: list[Operand] = []
        for first, *arguments in pipeline.commands:
            value = self._call(first, [*arguments, *piped], scope)
            piped = [Literal(value)]
        return value

    def _call(self, operand: Operand, arguments: list[Operand], scope: _Scope) -> Any:
        values = (self._call(each, [], scope) for each in arguments)
        match operand:
            case Function("and" | "or" as name):
                for value in values:
                    if bool(value) == (name == "or"):
                        break
                return value
            case Function(name):
                if name not in self._functions:
                    raise ValueError(f"bitmill does not have its function {name}")
                return self._functions[name](*values)
            case Chain(start, fields):
                value = scope[start] if isinstance(start, str) else self._value(start, scope)
                return reduce(_field, fields, value)
        return operand.value


def _field(value: Any, name: str) -> Any:
    if value is not None and not isinstance(value, dict):
        raise ValueError(f"it asks for the field {name} of {type(value).__name__}")
    return (value or {}).get(name)
