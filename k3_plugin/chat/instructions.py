"""Writes the system turns for a request's options. K3 was trained on these exact words."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from k3_plugin.chat.segments import Segment, turn
from k3_plugin.errors import RequestError

MAX_JSON_DEPTH = 64
# Only K3.1 knows "medium". For K3, `efforts.py` has already made it "high".
EFFORTS = ("low", "medium", "high", "max")

_TOOLS = "# Tools\nHere are the available tools, described in JSONSchema.\n\n"
_MORE_TOOLS = (
    "## New Tools Available\nThe system dynamically extends the toolset via lazy-loading.\n"
    "You have access to all existing and extended tools.\n"
    "Here are the specs for the extended tools.\n\n"
)
_EFFORT = (
    "`thinking_effort` guides on how much to think in your thinking channel (not including the "
    "response channel), supported values include `low`, `medium`, `high`, and `max`.\n"
    "Now the system is invoked with `thinking_effort={}`."
)
_TOOL_CHOICES = {
    "required": "You MUST call tools in the next message.",
    "none": "You MUST NOT call any tools in the next message.",
}
_RAW_JSON = (
    "Your response must be raw JSON data without markdown code blocks (```json) "
    "or any additional formatting."
)


def declare_tools(tools: Any, later: bool = False) -> Iterator[Segment]:
    heading = _MORE_TOOLS if later else _TOOLS
    return _system("tool-declare", heading + _json_block(tools, "The list of tools"))


def set_effort(effort: str) -> Iterator[Segment]:
    if effort not in EFFORTS:
        raise RequestError(f"thinking_effort is {effort!r}. Use one of: {', '.join(EFFORTS)}.")
    return _system("thinking-effort", _EFFORT.format(effort))


def set_tool_choice(choice: Any) -> Iterator[Segment]:
    """Writes the turn for "required" or "none". The format has none for any other choice."""
    if isinstance(choice, str) and choice in _TOOL_CHOICES:
        yield from _system("tool-choice", _invoked("tool_choice", choice, _TOOL_CHOICES[choice]))


def set_response_format(response_format: Any) -> Iterator[Segment]:
    options = response_format if isinstance(response_format, Mapping) else {"type": response_format}
    kind, rule = options.get("type"), _RAW_JSON
    if kind == "json_schema":
        schema = options.get("json_schema")
        if isinstance(schema, Mapping):
            schema = schema.get("schema", schema.get("json_schema", schema))
        rule += "\nThe JSON data must match the following schema:\n"
        rule += _json_block(schema, "The schema in response_format")
    if kind in ("json_object", "json_schema"):
        yield from _system("response-format", _invoked("response_format", kind, rule))


def check_depth(value: Any, what: str) -> None:
    """Refuses deeply nested JSON. Compiling it to a grammar can stall or crash a server."""
    level = [value]
    for _ in range(MAX_JSON_DEPTH + 1):
        nested = [item for item in level if isinstance(item, Mapping | list | tuple)]
        if not nested:
            return
        level = [
            child
            for item in nested
            for child in (item.values() if isinstance(item, Mapping) else item)
        ]
    raise RequestError(f"{what} is nested past the limit of {MAX_JSON_DEPTH} levels. Flatten it.")


def _json_block(value: Any, what: str) -> str:
    check_depth(value, what)
    try:
        text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), sort_keys=True)
    except TypeError as error:
        raise RequestError(f"{what} is not JSON: {error}.") from None
    return f"```json\n{text}\n```"


def _invoked(option: str, value: str, rule: str) -> str:
    return f"The system is invoked with `{option}={value}`.\n{rule}"


def _system(kind: str, text: str) -> Iterator[Segment]:
    return turn([Segment(text)], role="system", type=kind)
