"""The values that Ollama gives a template, from those that a Jinja template would get."""

import datetime
import re
from typing import Any

from bitmill.text.templates.go.interpreter import Interpreter, JsonList, Names, Struct
from bitmill.text.templates.go.parser import parse

Json = dict[str, Any]

_TYPESCRIPT = {"integer": "number", "array": "any[]", "object": "Record<string, any>"}
_TYPESCRIPT |= {name: name for name in ("string", "number", "boolean", "null")}
_RESPONSE = "\0the response\0"


def render(source: str, variables: Json, today: datetime.date) -> str:
    functions: dict[str, Any] = {
        "currentDate": lambda *_: str(today),
        "yesterdayDate": lambda *_: (today - datetime.timedelta(1)).isoformat(),
        "toTypeScriptType": lambda schema: schema.get("ToTypeScriptType", "any"),
    }
    fields = {
        name.lower() for action in re.findall(r"\{\{.*?\}\}", source, re.DOTALL) for name in re.findall(r"\w+", action)
    }
    has_place_for_answer = bool(fields & {"messages", "response"})
    template = Interpreter(parse(source if has_place_for_answer else source + "{{ .Response }}"), functions)
    thinks = variables.get("enable_thinking", True if "thinking" in fields else None)
    level = variables.get("reasoning_effort", "medium") if thinks else ""
    common = {"Think": bool(thinks), "IsThinkSet": thinks is not None, "ThinkLevel": level, "Response": ""}
    messages = _collated(variables["messages"])
    if "messages" not in fields:
        return _turn_by_turn(template, messages, common, variables["add_generation_prompt"])
    system = "\n\n".join(each["Content"] for each in messages if each["Role"] == "system")
    tools = JsonList(map(_tool, variables["tools"] or ()))
    return template.render(common | {"System": system, "Messages": messages, "Tools": tools})


def _turn_by_turn(template: Interpreter, messages: list[Struct], common: Json, is_open: bool) -> str:
    """Older templates take one exchange at a time. An open one is cut where its answer would start."""
    fields = {"system": "System", "user": "Prompt", "assistant": "Response"}
    empty = dict.fromkeys(fields.values(), "")
    turns = [empty.copy()]
    for message in (each for each in messages if each["Role"] in fields):
        if turns[-1]["Response"] or (turns[-1]["Prompt"] and message["Role"] == "system"):
            turns.append(empty.copy())
        turns[-1][fields[message["Role"]]] = message["Content"]
    if is_open:
        turns[-1]["Response"] += _RESPONSE
    return "".join(template.render(common | turn) for turn in turns).partition(_RESPONSE)[0]


def _collated(messages: list[Json]) -> list[Struct]:
    """Neighbours of one role become one message, unless they are the results of tools."""
    collated: list[Struct] = []
    for message in map(_message, messages):
        if collated and collated[-1]["Role"] == message["Role"] != "tool":
            collated[-1]["Content"] += "\n\n" + message["Content"]
            collated[-1]["ToolCalls"] += message["ToolCalls"]
        else:
            collated.append(message)
    return collated


def _message(given: Json) -> Struct:
    fields = {
        "Role": given["role"],
        "Content": given.get("content", ""),
        "Thinking": given.get("thinking", ""),
        "ToolCalls": [_call(index, call) for index, call in enumerate(given.get("tool_calls", ()))],
        "ToolName": given.get("name", ""),
        "ToolCallID": given.get("tool_call_id", ""),
    }
    return Struct(fields, **fields)


def _call(index: int, given: Json) -> Struct:
    arguments = Struct(dict(sorted(given["function"]["arguments"].items())))
    arguments.update(arguments.as_json)
    function = {"Index": index, "Name": given["function"]["name"], "Arguments": arguments}
    fields = {"ID": given.get("id", ""), "Function": Struct(function, **function)}
    return Struct(fields, **fields)


def _tool(given: Json) -> Struct:
    function = given["function"]
    schema = function.get("parameters") or {}
    optional = {"$defs": schema.get("$defs"), "items": schema.get("items"), "required": schema.get("required")}
    parameters = _struct({"type": schema.get("type", ""), **_stated(optional), "properties": _properties(schema)})
    described = {"name": function["name"], "description": function.get("description", ""), "parameters": parameters}
    return _struct({"type": "function", "function": _struct(described)})


def _properties(schema: Json) -> Struct:
    own = {name: _property(each) for name, each in sorted((schema.get("properties") or {}).items())}
    properties = Struct(own)
    properties.update(own)
    return properties


def _property(schema: Any) -> Struct:
    schema = schema if isinstance(schema, dict) else {}
    types = schema.get("type", [])
    fields = {
        "anyOf": list(map(_property, schema.get("anyOf", ()))),
        "type": Names([types] if isinstance(types, str) else types),
        "items": schema.get("items"),
        "description": schema.get("description", ""),
        "enum": schema.get("enum", []),
        "properties": _properties(schema),
        "required": schema.get("required", []),
    }
    spelt = [each["ToTypeScriptType"] for each in fields["anyOf"]] or [
        _TYPESCRIPT.get(t, "any") for t in fields["type"]
    ]
    return Struct(_stated(fields), **_struct(fields), ToTypeScriptType=" | ".join(spelt) or "any")


def _struct(as_json: Json) -> Struct:
    """Go's fields are the keys, with a capital."""
    return Struct(as_json, **{(name := key.lstrip("$"))[0].upper() + name[1:]: value for key, value in as_json.items()})


def _stated(entries: Json) -> Json:
    return {key: value for key, value in entries.items() if value}
