"""Reads an assistant's tool calls, and pairs the results that follow with them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from k3_plugin.chat.arguments import Argument, read_arguments
from k3_plugin.errors import RequestError

Message = Mapping[str, Any]


class Call(NamedTuple):
    id: str | None
    name: str
    arguments: list[Argument] | str  # text is what the model wrote, if not a JSON object


def read_calls(message: Message) -> list[Call]:
    calls = []
    for call in message.get("tool_calls") or ():
        function = call.get("function", call) if isinstance(call, Mapping) else None
        if not isinstance(function, Mapping) or function.get("name") is None:
            raise RequestError("A tool call has no function name.")
        arguments = read_arguments(function.get("arguments"), function["name"])
        calls.append(Call(_text_or_none(call.get("id")), function["name"], arguments))
    return calls


def in_call_order(results: Sequence[Message], calls: Sequence[Call]) -> list[Message]:
    """Sorts tool results into the order of their calls, as the format pairs them by position.

    If any result has an unknown id, they all stay in the order in which they came.
    """
    positions: dict[str | None, int] = {}
    for position, call in enumerate(calls):
        positions.setdefault(call.id, position)
    ids = [_text_or_none(result.get("tool_call_id", result.get("id"))) for result in results]
    if any(id_ is None or id_ not in positions for id_ in ids):
        return list(results)
    placed = sorted(zip(map(positions.__getitem__, ids), results, strict=True), key=lambda p: p[0])
    return [{**result, "tool": calls[position].name} for position, result in placed]


def answered_tool(result: Message, index: int, calls: Sequence[Call]) -> str:
    """Names the tool that gave a result. `index` counts from 1 after each assistant turn."""
    if (name := result.get("tool", result.get("name"))) is not None:
        return name
    if index > len(calls):
        raise RequestError(
            "A tool message answers no call of the assistant's last turn. "
            "Send that turn with its tool_calls, or give the message a name."
        )
    return calls[index - 1].name


def _text_or_none(value: Any) -> str | None:
    return None if value is None else str(value)
