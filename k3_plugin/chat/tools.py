"""Reads the tools that a request declares, and which of them the model may or must call."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from k3_plugin.chat.fields import Json, objects, optional, required
from k3_plugin.chat.instructions import check_depth
from k3_plugin.errors import RequestError

_MODES = ("auto", "none", "required")


class Choice(NamedTuple):
    declared: dict[str, Json]  # each tool's function by its name, from any turn
    allowed: dict[str, Json]  # those that may be called
    forced: bool
    parallel: bool
    stated: str | None  # what the prompt says of the choice. It has no words for a named tool


def read_tools(owner: Mapping[str, Any]) -> list[Json]:
    """Keeps the fields that Moonshot's API has, and of those the ones that are set."""
    tools = objects(owner, "tools")
    check_depth(tools, "The list of tools")
    return [{"type": "function", "function": _function(tool)} for tool in tools]


def function_tool(name: Any, description: Any, parameters: Any, strict: Any = None) -> Json:
    """Declares a tool as the chat API does."""
    fields = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": fields}


def named_choice(name: Any) -> Json:
    return {"type": "function", "function": {"name": name}}


def limited_choice(mode: Any, names: Sequence[Any]) -> Json:
    return {
        "type": "allowed_tools",
        "allowed_tools": {"mode": mode, "tools": [named_choice(name) for name in names]},
    }


def read_choice(body: Mapping[str, Any], tools: Sequence[Json]) -> Choice:
    declared = {tool["function"]["name"]: tool["function"] for tool in tools}
    given = "auto" if body.get("tool_choice") is None else body["tool_choice"]
    if not isinstance(given, dict):
        mode, stated, names = given, given, list(declared)
    elif limits := optional(given, "allowed_tools", dict):
        mode = stated = limits.get("mode")
        names = [_function(tool)["name"] for tool in objects(limits, "tools")]
    else:
        mode, stated, names = "required", None, [_function(given, "tool_choice")["name"]]

    if mode not in _MODES:
        raise RequestError(f"tool_choice is {mode!r}. Use {', '.join(_MODES)}, or name a tool.")
    if unknown := [name for name in names if name not in declared]:
        raise RequestError(f"tool_choice names {unknown[0]!r}, which is not among the tools.")
    if mode == "required" and not names:
        raise RequestError("tool_choice requires a call, but the request has no tools.")
    allowed = {name: declared[name] for name in names if mode != "none"}
    parallel = optional(body, "parallel_tool_calls", bool, True)
    return Choice(declared, allowed, mode == "required", parallel, stated)


def _function(tool: Json, what: str = "A tool") -> Json:
    if (kind := optional(tool, "type", str, "function")) != "function":
        raise RequestError(f"{what} has the type {kind!r}, but K3 calls only functions.")
    given = required(tool, "function", dict, what)
    if not required(given, "name", str, what):
        raise RequestError(f"{what} has an empty name.")
    kinds = {"name": str, "description": str, "parameters": dict, "strict": bool}
    fields = {name: optional(given, name, kind) for name, kind in kinds.items()}
    return {name: value for name, value in fields.items() if value is not None}
