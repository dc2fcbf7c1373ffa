"""The tools that a caller offers, and the calls that a model makes."""

import functools
import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from bitmill.text.grammars.schemas import Schema
from bitmill.text.templates.messages import plain_data

MAX_TOOLS = 512
NAME = r"[\w.:-]{1,128}"


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]


def call_id(*facts: object) -> str:
    """Nine letters and digits, which is all that Mistral's templates take."""
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:9]


@dataclass(frozen=True)
class Tools:
    definitions: list[dict[str, Any]]  # In OpenAI's form.
    required: list[str]  # The answer must call one of these. With none, it is free.
    several: bool  # Whether it may make more calls than one.
    strict: frozenset[str]  # These tools' schemas hold in full. If there are any, all calls are enforced.

    @staticmethod
    def checked(tools: Any, choice: Any, parallel: bool) -> "Tools | None":
        if tools is not None and (not isinstance(tools, Sequence) or isinstance(tools, str) or len(tools) > MAX_TOOLS):
            raise TypeError(f"tools must be a list of at most {MAX_TOOLS} functions in OpenAI's form.")
        functions = list(map(_function, plain_data(list(tools or ()))))
        definitions = list(map(_definition, functions))
        names = [each["function"]["name"] for each in definitions]
        if len(set(names)) < len(names):
            raise ValueError("Two tools have the same name. Rename one.")
        strict = frozenset(function["name"] for function in functions if function.get("strict"))
        if choice in (None, "auto", "none"):
            return Tools(definitions, [], parallel, strict) if definitions and choice != "none" else None
        if choice == "required" and names:
            return Tools(definitions, names, parallel, strict)
        function = choice.get("function", choice) if isinstance(choice, Mapping) else None
        if (name := function.get("name") if isinstance(function, Mapping) else choice) not in names:
            raise ValueError(f'tool_choice must be "auto", "none", "required" or one of {names}, not {choice!r:.200}.')
        return Tools(definitions, [str(name)], several=False, strict=strict)

    @functools.cached_property
    def schemas(self) -> dict[str, Schema]:
        """The JSON schema of each tool's arguments."""
        return {each["function"]["name"]: each["function"]["parameters"] for each in self.definitions}


def _function(tool: Any) -> dict[str, Any]:
    kind = tool.get("type", "function") if isinstance(tool, dict) else type(tool).__name__
    function = tool.get("function", tool) if kind == "function" else None
    if not isinstance(function, dict):
        raise ValueError(f"A tool must be a function in OpenAI's form, not {kind!r:.100}.")
    return function


def _definition(function: dict[str, Any]) -> dict[str, Any]:
    name = function.get("name")
    parameters = function.get("parameters") or {"properties": {}}
    if not isinstance(name, str) or not re.fullmatch(NAME, name):
        raise ValueError(f"A tool's name must be 1 to 128 letters, digits and _.:- but one is {name!r:.200}.")
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise ValueError(f"The parameters of the tool {name} must be the JSON Schema of an object.")
    described = {"name": name, "description": function.get("description") or ""}
    return {"type": "function", "function": described | {"parameters": {"type": "object"} | parameters}}


def simple_tool(name: str, description: str, /, **types: str) -> dict[str, Any]:
    """A function whose parameters are all required, and have these JSON types."""
    properties = {parameter: {"type": kind} for parameter, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    return {"name": name, "description": description, "parameters": parameters}
