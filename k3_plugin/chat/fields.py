"""Reads the fields of a request's JSON, and names any that has the wrong type."""

from collections.abc import Mapping
from typing import Any

from k3_plugin.errors import RequestError

Json = dict[str, Any]

_NAMES = {str: "a string", bool: "true or false", dict: "an object", list: "a list"}


def optional(owner: Mapping[str, Any], name: str, kind: type, default: Any = None) -> Any:
    """A null counts as absent, as clients write one for each field that they leave unset."""
    if (value := owner.get(name)) is None:
        return default
    if not isinstance(value, kind):
        raise RequestError(f"{name} must be {_NAMES[kind]}, not {type(value).__name__}.")
    return value


def required(owner: Mapping[str, Any], name: str, kind: type, what: str) -> Any:
    if (value := optional(owner, name, kind)) is None:
        raise RequestError(f"{what} has no {name}.")
    return value


def objects(owner: Mapping[str, Any], name: str) -> list[Json]:
    items = optional(owner, name, list, [])
    if not all(isinstance(item, dict) for item in items):
        raise RequestError(f"Each item of {name} must be an object.")
    return items


def parts(owner: Mapping[str, Any], name: str = "content") -> list[Json]:
    """Reads content, which is a text or a list of parts, as a list of parts."""
    content = owner.get(name)
    items = content if isinstance(content, list | tuple) else [] if content is None else [content]
    if strays := [item for item in items if not isinstance(item, str | dict)]:
        raise RequestError(f"{name} must be text or parts, not {type(strays[0]).__name__}.")
    return [text_part(item) if isinstance(item, str) else item for item in items]


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}
