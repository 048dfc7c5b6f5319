"""Renders OpenAI-style messages in XTML, K3's chat format."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from k3_plugin.chat import instructions
from k3_plugin.chat.segments import IMAGE_PLACEHOLDER, Segment, element, start_tag, turn
from k3_plugin.chat.tool_calls import Call, Message, answered_tool, in_call_order, read_calls
from k3_plugin.errors import RequestError

ROLES = ("system", "developer", "user", "assistant", "tool")


def render(
    messages: Sequence[Message],
    tools: Sequence[Mapping[str, Any]] | None = None,
    *,
    thinking: bool = True,
    add_generation_prompt: bool = True,
    continue_final_message: bool = False,
    thinking_effort: str | None = None,
    tool_choice: Any = None,
    response_format: Any = None,
    image_prompts: Sequence[str] | None = None,
    image_slot: str = IMAGE_PLACEHOLDER,
) -> list[Segment]:
    """Turns a chat into the segments of its prompt.

    Each image part becomes `image_slot`. If `image_prompts` are given, they instead replace the
    image parts, and the image placeholders in text, in order. `segments.image_prompt` writes one.
    """
    writer = _Writer(thinking, image_prompts, image_slot)
    begun: Message = {}
    if continue_final_message and messages and _role(messages[-1]) == "assistant":
        *messages, begun = messages
    segments = [
        *(instructions.declare_tools(tools) if tools else ()),
        *(instructions.set_effort(thinking_effort) if thinking and thinking_effort else ()),
        *writer.conversation(messages),
        *instructions.set_tool_choice(tool_choice),
        *instructions.set_response_format(response_format),
    ]
    if add_generation_prompt or begun:
        segments += writer.open_turn(begun)
    if writer.images:
        raise RequestError(f"The messages have no place for {len(writer.images)} of the images.")
    return [segment for segment in segments if segment.text]


class _Writer:
    def __init__(self, thinking: bool, image_prompts: Sequence[str] | None, slot: str) -> None:
        self.thinking = thinking
        self.images = None if image_prompts is None else deque(image_prompts)
        self.slot = slot

    def conversation(self, messages: Sequence[Message]) -> Iterator[Segment]:
        calls: list[Call] = []
        answered = 0
        for role, run in groupby(messages, _role):
            for message in in_call_order(list(run), calls) if role == "tool" else run:
                name = _name(message)
                if role == "assistant":
                    calls, answered = read_calls(message), 0
                    yield from turn(self.reply(message, calls), role=role, **name)
                elif role == "tool":
                    answered += 1
                    tool = answered_tool(message, answered, calls)
                    yield from turn(self.content(message), role=role, tool=tool, index=answered)
                elif role == "system" and message.get("tools"):
                    yield from instructions.declare_tools(message["tools"], later=True)
                else:
                    yield from turn(self.content(message), role=role, **name)

    def open_turn(self, begun: Message) -> Iterator[Segment]:
        """Writes the assistant's turn as far as it has got. With no text, it is still thinking."""
        yield from start_tag("message", role="assistant", **_name(begun))
        if self.thinking and not begun.get("content"):
            yield from start_tag("think")
            yield from self.text(_thought(begun))
            return
        # Unlike a finished turn, this one gets no empty thought from Moonshot's API.
        if self.thinking and _thought(begun):
            yield from element("think", self.text(_thought(begun)))
        yield from start_tag("response")
        yield from self.content(begun)

    def reply(self, message: Message, calls: Sequence[Call]) -> Iterator[Segment]:
        if self.thinking:
            yield from element("think", self.text(_thought(message)))
        yield from element("response", self.content(message))
        if calls:
            yield from element("tools", self.calls(calls))

    def calls(self, calls: Sequence[Call]) -> Iterator[Segment]:
        for index, call in enumerate(calls, 1):
            yield from element("call", self.arguments(call), tool=call.name, index=index)

    def arguments(self, call: Call) -> Iterator[Segment]:
        if isinstance(call.arguments, str):
            yield from element("json", self.text(call.arguments), type="object")
            return
        for key, kind, text in call.arguments:
            yield from element("argument", self.text(text), key=key, type=kind)

    def content(self, message: Message) -> Iterator[Segment]:
        content = message.get("content")
        parts = content if isinstance(content, list | tuple) else [content]
        for part in parts if content is not None else ():
            if isinstance(part, str):
                yield from self.text(part)
            elif not isinstance(part, Mapping):
                raise RequestError(f"Content must be text or parts, not {type(part).__name__}.")
            elif part.get("type") in ("image", "image_url"):
                yield self.image()
            elif isinstance(part.get("text"), str):
                yield from self.text(part["text"])
            else:
                raise RequestError(
                    f"K3 reads text and images, but a message has a {part.get('type')!r} part."
                )

    def text(self, text: str) -> Iterator[Segment]:
        first, *rest = [text] if self.images is None else text.split(IMAGE_PLACEHOLDER)
        yield Segment(first)
        for piece in rest:
            yield from (self.image(), Segment(piece))

    def image(self) -> Segment:
        if self.images is not None and not self.images:
            raise RequestError("The messages have more places for images than there are images.")
        return Segment(self.images.popleft() if self.images else self.slot, True)


def _thought(message: Message) -> str:
    thought = str(message.get("reasoning_content") or message.get("reasoning") or "")
    return thought if thought.strip() else ""


def _name(message: Message) -> dict[str, Any]:
    return {"name": message["name"]} if message.get("name") else {}


def _role(message: Message) -> str:
    role = message.get("role") if isinstance(message, Mapping) else None
    if role not in ROLES:
        raise RequestError(f"A message has the role {role!r}. Use one of: {', '.join(ROLES)}.")
    return "system" if role == "developer" else role
