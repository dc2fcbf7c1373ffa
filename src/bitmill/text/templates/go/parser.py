"""The syntax of Go's text/template."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_STRING = r'"(?:\\.|[^"\\])*"|`[^`]*`'
_ACTION = re.compile(rf"\{{\{{(-\s)?(\s*/\*.*?\*/|(?:{_STRING}|[^\"`])*?)(\s-)?\}}\}}", re.DOTALL)
_TOKEN = re.compile(rf"{_STRING}|'(?:\\.|[^'])'|:=|[=|,(]|\)(?:\.\w+)*|[^\s=|,():]+|\S", re.DOTALL)
_CONSTANTS = {"true": True, "false": False, "nil": None}
_SPACE = " \t\r\n"


class Literal(NamedTuple):
    value: Any


class Function(NamedTuple):
    name: str


class Chain(NamedTuple):
    """Fields of a variable, of the dot, or of a pipeline in parentheses."""

    start: "str | Pipeline"
    fields: list[str]


Operand = Literal | Function | Chain


@dataclass
class Pipeline:
    commands: list[list[Operand]]
    variables: list[str] = field(default_factory=list)
    declares: bool = False


@dataclass
class Action:
    keyword: str  # Empty if it prints or assigns.
    pipeline: Pipeline
    body: list["Node"] = field(default_factory=list)
    otherwise: list["Node"] = field(default_factory=list)
    name: str = ""  # Of a template that it defines or runs.


Node = str | Action


def parse(source: str) -> list[Node]:
    nodes, ending = _block(_pieces(source))
    if ending:
        raise ValueError(f"it has an {ending[0]} too many")
    return nodes


def _pieces(source: str) -> Iterator[str | list[str]]:
    """Yields text, and each action's tokens."""
    position = 0
    trims = False
    for action in _ACTION.finditer(source):
        text = source[position : action.start()].lstrip(_SPACE * trims)
        yield text.rstrip(_SPACE if action[1] else "")
        if not action[2].lstrip().startswith("/*"):
            yield _TOKEN.findall(action[2])
        position = action.end()
        trims = bool(action[3])
    if "{{" in source[position:]:
        raise ValueError("an action is not closed")
    yield source[position:].lstrip(_SPACE * trims)


def _block(pieces: Iterator[str | list[str]]) -> tuple[list[Node], list[str]]:
    """Returns the nodes up to an `else` or an `end`, and that action."""
    nodes: list[Node] = []
    for piece in pieces:
        match piece:
            case str():
                nodes.append(piece)
            case ["end" | "else", *_]:
                return nodes, piece
            case ["if" | "with" | "range" as keyword, *tokens]:
                nodes.append(_branches(Action(keyword, _pipeline(tokens)), pieces))
            case ["define" | "block" | "template" as keyword, name, *tokens]:
                action = Action(keyword, _pipeline(tokens or ["nil"]), name=_text(name))
                nodes.append(action if keyword == "template" else _branches(action, pieces))
            case ["break" | "continue" as keyword]:
                nodes.append(Action(keyword, Pipeline([])))
            case _:
                nodes.append(Action("", _pipeline(list(piece))))
    return nodes, []


def _branches(action: Action, pieces: Iterator[str | list[str]]) -> Action:
    action.body, ending = _block(pieces)
    match ending:
        case ["else"]:
            action.otherwise, ending = _block(pieces)
        case ["else", "if" | "with" as keyword, *tokens]:
            action.otherwise, ending = [_branches(Action(keyword, _pipeline(tokens)), pieces)], ["end"]
    if ending != ["end"]:
        raise ValueError(f"its {action.keyword} has no end")
    return action


def _pipeline(tokens: list[str]) -> Pipeline:
    match tokens:
        case [first, ",", second, ":=" | "=" as sign, *rest]:
            return Pipeline(_commands(iter(rest))[0], [first, second], sign == ":=")
        case [first, ":=" | "=" as sign, *rest]:
            return Pipeline(_commands(iter(rest))[0], [first], sign == ":=")
    return Pipeline(_commands(iter(tokens))[0])


def _commands(tokens: Iterator[str]) -> tuple[list[list[Operand]], list[str]]:
    """Returns those up to a closing parenthesis, and the fields after that."""
    commands: list[list[Operand]] = [[]]
    for token in tokens:
        if token.startswith(")"):
            return commands, token.split(".")[1:]
        if token == "|":
            commands.append([])
        elif token == "(":
            inner, fields = _commands(tokens)
            commands[-1].append(Chain(Pipeline(inner), fields))
        else:
            commands[-1].append(_operand(token))
    return commands, []


def _operand(token: str) -> Operand:
    if token[0] in ".$":
        start, *fields = token.split(".")
        return Chain(start or ".", list(filter(None, fields)))
    if token[0] in '"`':
        return Literal(_text(token))
    if token[0] == "'":
        return Literal(ord(_text(token)))
    if re.match(r"[-+]?\d", token):
        return Literal(ast.literal_eval(token))
    return Literal(_CONSTANTS[token]) if token in _CONSTANTS else Function(token)


def _text(token: str) -> str:
    """Go's escapes are Python's too."""
    return token[1:-1] if token[0] == "`" else str(ast.literal_eval(token))
