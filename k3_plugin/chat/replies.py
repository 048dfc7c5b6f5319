"""Reads what the model writes, as it comes, into a thought, a text and calls."""

import json
import re
from collections.abc import Container, Iterator
from dataclasses import dataclass, field, replace

from k3_plugin.chat.arguments import new_call_id, to_json
from k3_plugin.chat.segments import CLOSE, OPEN, SEP, unescape, without_cut_tag


def _tag(name: str) -> str:
    return f"{CLOSE}{name[1:]}{SEP}" if name.startswith("/") else f"{OPEN}{name}{SEP}"


# The tags that count in each place where text is kept, and where each leads. The model may open
# the next element without closing the last.
_AFTER_THOUGHT = {"response": "text", "/response": "text", "tools": "tools", "/message": "end"}
_EXITS = {
    place: {_tag(name): target for name, target in exits.items()}
    for place, exits in {
        "thought": {"think": "thought", "/think": "text", **_AFTER_THOUGHT},
        "text": _AFTER_THOUGHT,
        "argument": {"/argument": "call"},
        "json": {"/json": "call"},
    }.items()
}
_ANY_TAG = re.compile(r"<\|(open|close)\|>\s*(\w+)((?:(?!<\|(?:open|close)\|>).)*?)<\|sep\|>", re.S)
_ATTRIBUTE = re.compile(r'(\w+)="([^"]*)"')


@dataclass
class CallPiece:
    index: int
    arguments: str = ""  # the next part of their JSON
    source: str = ""  # what the model wrote for this piece
    name: str | None = None  # only a call's first piece has a name and an id
    id: str | None = None


@dataclass
class Reply:
    """A whole reply, or what one step adds to it."""

    thought: str = ""
    text: str = ""
    calls: list[CallPiece] = field(default_factory=list)


def read_reply(output: str, in_thought: bool, respelt_tools: Container[str] = ()) -> Reply:
    """Reads a finished reply. A call that was cut short is left out."""
    reader = ReplyReader(in_thought, respelt_tools)
    reply = reader.read(output, finished=True)
    return replace(reply, calls=[call for call in reply.calls if call.index != reader.open_call])


class ReplyReader:
    """A call to one of `respelt_tools` comes in one piece, as its id depends on its arguments."""

    def __init__(self, in_thought: bool, respelt_tools: Container[str] = ()) -> None:
        self.open_call: int | None = None
        self._place = "thought" if in_thought else "text"
        self._respelt_tools = respelt_tools
        self._unread = ""
        self._calls = 0
        self._piece = CallPiece(0)  # not yet given out
        self._separator = "{"
        self._value: str | None = None  # an argument that is not a string, until it is whole

    def read(self, more: str, finished: bool = False) -> Reply:
        self._unread += more
        reply = Reply()
        while self._read_text(reply, finished) if self._place in _EXITS else self._read_tag(reply):
            pass
        if self._piece.name not in self._respelt_tools or finished:
            self._give_piece(reply)
        return reply

    def _read_text(self, reply: Reply, finished: bool) -> bool:
        exits, unread = _EXITS[self._place], self._unread
        end, tag = min(((unread.find(t), t) for t in exits if t in unread), default=(-1, ""))
        if not tag:
            end = len(without_cut_tag(unread)) if finished else next(_possible_tags(unread, exits))
        text, self._unread = unread[:end], unread[end + len(tag) :]
        if self._place == "thought":
            reply.thought += text
        elif self._place == "text":
            reply.text += text
        else:
            self._piece.source += text + tag
            self._piece.arguments += self._value_json(text, ended=bool(tag))
        self._place = exits.get(tag, self._place)
        return bool(tag)

    def _value_json(self, text: str, ended: bool) -> str:
        if self._place == "json":
            return text
        if self._value is None:
            return to_json(text)[1:-1] + ('"' if ended else "")
        self._value += text
        return _as_written(self._value) if ended else ""

    def _read_tag(self, reply: Reply) -> bool:
        if self._place == "end" or not (found := _ANY_TAG.search(self._unread)):
            return False
        self._unread = self._unread[found.end() :]
        name = found[2] if found[1] == "open" else f"/{found[2]}"
        attributes = {key: unescape(value) for key, value in _ATTRIBUTE.findall(found[3])}
        if self._place == "call":
            self._piece.source += found[0]
            self._read_tag_in_call(name, attributes, reply)
        if name == "call" and attributes.get("tool"):
            self._piece = CallPiece(self._calls, source=found[0], name=attributes["tool"])
            self.open_call, self._calls = self._calls, self._calls + 1
            self._place, self._separator = "call", "{"
        elif name in ("/tools", "/message"):
            self._place = "end"
        return True

    def _read_tag_in_call(self, name: str, attributes: dict[str, str], reply: Reply) -> None:
        if name == "argument" and self._separator:
            is_string = attributes.get("type", "string") == "string"
            key = to_json(attributes.get("key", ""))
            self._piece.arguments += f"{self._separator}{key}: " + ('"' if is_string else "")
            self._place, self._separator, self._value = name, ", ", None if is_string else ""
        elif name == "json" and self._separator == "{":
            self._place, self._separator = name, ""
        elif name in ("/call", "call", "/tools", "/message"):
            self._piece.arguments += {"{": "{}", ", ": "}", "": ""}[self._separator]
            self._place, self.open_call = "tools", None
            self._give_piece(reply)

    def _give_piece(self, reply: Reply) -> None:
        piece = self._piece
        if piece.name:
            is_whole = self.open_call is None and self._separator == ", "
            carries = is_whole and piece.name in self._respelt_tools
            piece.id = new_call_id(piece.arguments) if carries else new_call_id()
        if piece.name or piece.arguments:
            reply.calls.append(piece)
            self._piece = CallPiece(piece.index)


def _possible_tags(text: str, tags: dict[str, str]) -> Iterator[int]:
    """Yields each place from which more text could make one of the tags. The end is one."""
    for start in range(max(len(text) - max(map(len, tags)), 0), len(text) + 1):
        if any(tag.startswith(text[start:]) for tag in tags):
            yield start


def _as_written(value: str) -> str:
    """Keeps the bytes of a value that is JSON. Any other becomes a string."""
    try:
        json.loads(value)
    except (ValueError, RecursionError):
        return to_json(value)
    return value
