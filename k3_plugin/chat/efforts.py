"""Decides whether the model thinks, and how much, from all the ways in which clients say so."""

from collections.abc import Iterator, Mapping
from typing import Any

from k3_plugin.errors import RequestError

DEFAULT_EFFORT = "max"
_NO_THOUGHT = ("none", "off")
_NEAREST = {
    "minimal": "low",
    "low": "low",
    "medium": "high",
    "high": "high",
    "xhigh": "max",
    "ultra": "max",
    "max": "max",
}
_THINKING_TYPES = {"enabled": True, "adaptive": True, "disabled": False, "between_tools": False}


def read_thinking(
    body: Mapping[str, Any], defaults: Mapping[str, Any], has_medium: bool, renamed: Mapping
) -> str | None:
    """Returns the effort, or None for no thought. `renamed` is the operator's map of efforts."""
    own = list(_wishes(body, renamed))
    wishes = [*own, *_wishes({"chat_template_kwargs": defaults}, {}), (True, DEFAULT_EFFORT)]
    if not wishes[0][0]:
        return None
    effort = next(effort for _, effort in wishes if effort)
    return effort if has_medium and effort == "medium" else _NEAREST[effort]


def _wishes(body: Mapping[str, Any], renamed: Mapping) -> Iterator[tuple[bool, str | None]]:
    """Yields whether to think and any effort, for each field that is set. The first one wins."""
    options, thinking = _object(body, "chat_template_kwargs"), _object(body, "thinking")
    reasoning = _object(body, "reasoning")
    for name in ("thinking", "enable_thinking"):
        if options.get(name) is not None:
            yield bool(options[name]), None
    if (kind := thinking.get("type")) is not None:
        if str(kind) not in _THINKING_TYPES:
            raise RequestError(f"thinking.type is {kind!r}. Use enabled or disabled.")
        yield _THINKING_TYPES[kind], None
    if isinstance(reasoning.get("enabled"), bool):
        yield reasoning["enabled"], None
    efforts = {
        "thinking_effort": options.get("thinking_effort"),
        "thinking.effort": thinking.get("effort"),
        "reasoning.effort": reasoning.get("effort"),
        "reasoning_effort": body.get("reasoning_effort"),
        "chat_template_kwargs.reasoning_effort": options.get("reasoning_effort"),
    }
    for name, given in efforts.items():
        if given is not None:
            effort = renamed.get(str(given), str(given))
            if effort not in (*_NO_THOUGHT, *_NEAREST):
                raise RequestError(f"{name} is {given!r}. Use one of: none, {', '.join(_NEAREST)}.")
            yield (False, None) if effort in _NO_THOUGHT else (True, effort)
    if body.get("thinking") is not None:  # Moonshot's default type
        yield True, None


def _object(body: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    if not isinstance(value := body.get(name), Mapping | None):
        raise RequestError(f"{name} must be an object, not {type(value).__name__}.")
    return value or {}
