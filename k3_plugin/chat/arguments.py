"""Converts a call's arguments between JSON and XTML, and keeps the bytes that the model wrote.

`[1,2]` and `[1, 2]` are the same value but different tokens. A reply that is sent back must be the
tokens that were generated, or the cache loses it.
"""

import base64
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple
from uuid import uuid4

from k3_plugin.chat.instructions import check_depth
from k3_plugin.errors import RequestError

# bool comes first, as it is a kind of int.
_JSON_TYPES = (
    (bool, "boolean"),
    (type(None), "null"),
    (int | float, "number"),
    (str, "string"),
    (Mapping, "object"),
)
_PUNCTUATION = re.compile(r"\s*[{:,]?\s*")
_SPELLING_MARK = "_k3_"


class Argument(NamedTuple):
    key: str
    type: str
    text: str  # a string's own characters, or any other value's JSON


def json_type(value: Any) -> str:
    return next((name for type_, name in _JSON_TYPES if isinstance(value, type_)), "array")


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def read_arguments(given: Any, tool: str) -> list[Argument] | str:
    """Reads an object or its JSON. Text that is not a JSON object is returned as it is."""
    if given is None or (isinstance(given, str) and not given.strip()):
        return []
    try:
        values = json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError):
        return given
    check_depth(values, f"An argument of a call to {tool}")
    if not isinstance(values, Mapping):
        return given if isinstance(given, str) else _dump(values, tool)
    members = _members(given if isinstance(given, str) else _dump(values, tool))
    return [
        Argument(key, json_type(value), value if isinstance(value, str) else text)
        for key, value, text in members
    ]


def new_call_id(arguments: str = "{}") -> str:
    """Makes a call's id. It carries each value that a client would not spell as the model did.

    The Messages API gives arguments as an object, so only the id brings their bytes back.
    """
    odd = [(key, text) for key, _, text in _members(arguments) if text != _respell(text)]
    carried = base64.urlsafe_b64encode(_join(odd).encode()).decode().rstrip("=")
    return f"call_{uuid4().hex[:24]}" + (_SPELLING_MARK + carried if odd else "")


def spell_as_generated(values: Mapping[str, Any], call_id: str) -> str:
    """Writes arguments as JSON, with the bytes in the id for each value that is unchanged."""
    check_depth(values, "The input of a tool_use block")
    spelt = {key: to_json(value) for key, value in values.items()}
    try:
        carried = base64.urlsafe_b64decode(call_id.partition(_SPELLING_MARK)[2] + "==").decode()
        json.loads(carried)
        for key, value, text in _members(carried):
            if key in values and _canonical(value) == _canonical(values[key]):
                spelt[key] = text
    except (ValueError, TypeError, RecursionError):
        pass  # the id carries nothing
    return _join(spelt.items())


def _members(text: str) -> Iterator[tuple[str, Any, str]]:
    """Yields the key, the value and the value's own text, for each member of a JSON object."""
    decoder, end = json.JSONDecoder(), 0
    while not text.startswith("}", start := _skip(text, end)):
        key, end = decoder.raw_decode(text, start)
        value, end = decoder.raw_decode(text, start := _skip(text, end))
        yield key, value, text[start:end]


def _skip(text: str, start: int) -> int:
    return next(_PUNCTUATION.finditer(text, start)).end()


def _join(members: Iterable[tuple[str, str]]) -> str:
    return "{" + ", ".join(f"{to_json(key)}: {text}" for key, text in members) + "}"


def _respell(text: str) -> str:
    return to_json(json.loads(text, parse_float=_as_javascript_reads))


def _canonical(value: Any) -> str:
    return json.dumps(json.loads(_respell(to_json(value))), sort_keys=True)


def _as_javascript_reads(number: str) -> int | float:
    value = float(number)
    return int(value) if value.is_integer() else value


def _dump(value: Any, tool: str) -> str:
    try:
        return to_json(value)
    except TypeError as error:
        raise RequestError(f"An argument of a call to {tool} is not JSON: {error}.") from None
