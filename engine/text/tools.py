"""A request's tools, and which of them the model may or must call."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...reference.sampling.structured_outputs import schema_text
from ...registry import UnsupportedError

NAME = re.compile(r"[A-Za-z0-9_.:/-]{1,128}")
MAX_TOOLS = 512
#: Where Anthropic's API, MCP and others have a tool's schema.
_STRAY_SCHEMAS = "input_schema", "inputSchema", "schema", "args_schema", "properties"

ToolChoice = str | Mapping[str, Any] | None


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: dict[str, Any]
    #: Whether a keyword that cannot be enforced is refused.
    strict: bool

    def shown(self) -> dict[str, Any]:
        """As templates take it."""
        parts = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": parts}


@dataclass(frozen=True)
class Tools:
    #: The prompt shows these: all of them, unless none may be called. A model that sees a tool
    #: and is kept from calling it answers with the remains of a call.
    listed: tuple[Tool, ...]
    #: Those that may be called, by name.
    allowed: Mapping[str, Tool]
    required: bool
    parallel: bool


def read_tools(
    tools: Sequence[Mapping[str, Any]] | None, choice: ToolChoice, parallel: bool | None
) -> Tools | None:
    """From the shapes of OpenAI's chat completions. None if there are no tools."""
    if not isinstance(tools, list | tuple | None):
        raise ValueError(f"tools must be a list, not {type(tools).__name__}")
    if not isinstance(parallel, bool | None):
        raise ValueError(f"parallel_tool_calls must be true or false, not {parallel!r:.40}")
    if not tools:
        if choice not in (None, "auto", "none"):
            raise ValueError(f"tool_choice is {choice!r:.80}, but there are no tools")
        return None
    if len(tools) > MAX_TOOLS:
        raise ValueError(f"there may be at most {MAX_TOOLS} tools, not {len(tools):,}")
    named: dict[str, Tool] = {}
    for index, given in enumerate(tools):
        tool = _tool(f"tools[{index}]", given)
        if named.setdefault(tool.name, tool) is not tool:
            raise ValueError(f"two tools are named {tool.name!r}")
    names, required = _chosen(choice, list(named))
    if unknown := [name for name in names if not isinstance(name, str) or name not in named]:
        raise ValueError(f"tool_choice names {unknown[0]!r:.140}, which is not among the tools")
    one = parallel is False or (isinstance(choice, Mapping) and choice["type"] == "function")
    listed = tuple(named.values()) if names else ()
    return Tools(listed, {name: named[name] for name in names}, required, not one)


def _tool(where: str, given: object) -> Tool:
    if isinstance(given, Mapping) and (kind := given.get("type", "function")) != "function":
        raise UnsupportedError(f"{where}: only tools of type 'function' work, not {kind!r:.40}")
    function = given.get("function", given) if isinstance(given, Mapping) else None
    if not isinstance(function, Mapping):
        raise ValueError(f"{where} must be {{'type': 'function', 'function': {{'name': ...}}}}")
    name, description = function.get("name"), function.get("description") or ""
    if not isinstance(name, str) or not NAME.fullmatch(name):
        raise ValueError(
            f"{where}: a name must be 1 to 128 letters, digits or any of _.:/-, not {name!r:.140}"
        )
    if not isinstance(description, str):
        raise ValueError(f"{where}: the description must be a string")
    if not function.get("parameters"):
        assert isinstance(given, Mapping)
        if given.get("parameters"):
            raise ValueError(f"{where}: 'parameters' must be inside 'function'")
        check_no_stray_schema(where, {**given, **function})
    given = function.get("parameters") or {"type": "object", "properties": {}}
    parameters = json.loads(schema_text(f"{where}: parameters", given))
    parameters = {keyword: value for keyword, value in parameters.items() if value is not None}
    if parameters.get("type", "object") != "object":
        raise ValueError(f"{where}: parameters must be a schema of type 'object'")
    required = parameters.get("required", [])
    if not (isinstance(required, list) and all(isinstance(one, str) for one in required)):
        raise ValueError(f"{where}: the parameters' 'required' must be a list of names")
    if not isinstance(parameters.get("properties", {}), dict):
        raise ValueError(f"{where}: the parameters' 'properties' must be a schema for each name")
    return Tool(name, description, parameters, bool(function.get("strict")))


def check_no_stray_schema(where: str, tool: Mapping[str, Any]) -> None:
    """For a tool without `parameters`, which could otherwise be called only with no arguments."""
    for key in _STRAY_SCHEMAS:
        if tool.get(key):
            raise ValueError(
                f"{where}: a schema goes in the function's 'parameters', not in {key!r}"
            )


def _chosen(choice: ToolChoice, names: list[str]) -> tuple[list[Any], bool]:
    """The tools that may be called, and whether one must be."""
    match choice:
        case None | "auto" | "required":
            return names, choice == "required"
        case "none":
            return [], False
        case {"type": "function", "function": {"name": name}}:
            return [name], True
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [_, *_] as some},
        }:
            return [_tool("tool_choice", one).name for one in some], mode == "required"
    raise ValueError(
        "tool_choice must be 'auto', 'none', 'required' or "
        f"{{'type': 'function', 'function': {{'name': ...}}}}, not {choice!r:.80}"
    )
