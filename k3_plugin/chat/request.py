"""Puts a request into the one form that its prompt is made from, whichever host or API took it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Literal

from k3_plugin.chat import tools as declarations
from k3_plugin.chat.efforts import read_thinking
from k3_plugin.chat.fields import Json, image_part, objects, optional, parts, required, text_part
from k3_plugin.chat.instructions import check_depth
from k3_plugin.chat.segments import MEDIA_PAD
from k3_plugin.chat.tool_calls import in_call_order, read_calls
from k3_plugin.chat.vocabulary import TokenLimit, Vocabulary
from k3_plugin.chat.xtml import render
from k3_plugin.errors import RequestError

# Offline callers can give these only among a template's options.
_ALSO_OPTIONS = (
    "tools",
    "tool_choice",
    "response_format",
    "add_generation_prompt",
    "continue_final_message",
)
# The field that holds the text, for each type of part that is text.
_TEXT_FIELDS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "tool_reference": "name",
}
_THOUGHT_PARTS = ("thinking", "reasoning")


@dataclass(frozen=True)
class ChatSettings:
    """What the model and the server's flags say about every request."""

    model_type: str = "kimi_k3"
    default_options: Mapping[str, Any] = field(default_factory=dict)
    renamed_efforts: Mapping[str, str] = field(default_factory=dict)
    hides_forbidden_tools: bool = False


@dataclass(eq=False)
class Chat:
    messages: list[Json]  # each has a list of parts, and tool results are in their calls' order
    tools: list[Json]  # those declared before the first message
    choice: declarations.Choice
    effort: str | None  # None for no thought
    response_format: Json | None
    ending: Literal["new turn", "continued turn", "no turn"]
    # The tools whose calls need `arguments.new_call_id` to bring their bytes back.
    respelt_tools: frozenset[str] = frozenset()

    @property
    def images(self) -> list[Json]:
        """The image parts, in the order of their places in the prompt."""
        return [part for m in self.messages for part in m["content"] if part["type"] != "text"]

    @property
    def has_begun_answer(self) -> bool:
        return self.ending == "continued turn" and bool(self.messages[-1]["content"])

    @property
    def opens_thought(self) -> bool:
        """Whether the model's first token is part of a thought."""
        return self.effort is not None and not self.has_begun_answer

    @property
    def uncounted_tokens(self) -> int:
        """Moonshot's API leaves the tag that opens a new reply out of `prompt_tokens`."""
        return 3 if self.ending == "new turn" else 0

    def encode(self, vocabulary: Vocabulary, limit: TokenLimit | None = None) -> list[int]:
        """Makes the prompt. It has one `<|media_pad|>` for each image."""
        segments = render(
            self.messages,
            self.tools,
            thinking=self.effort is not None,
            thinking_effort=self.effort,
            add_generation_prompt=self.ending != "no turn",
            continue_final_message=self.ending == "continued turn",
            tool_choice=self.choice.stated,
            response_format=self.response_format,
            image_slot=MEDIA_PAD,
        )
        return vocabulary.encode_segments(segments, limit)


def normalise(body: Mapping[str, Any], settings: ChatSettings) -> Chat:
    """Reads a request of the chat API. The other APIs' requests are translated to that first."""
    has_medium = settings.model_type == "kimi_k31"
    effort = read_thinking(body, settings.default_options, has_medium, settings.renamed_efforts)
    options = {**settings.default_options, **(body.get("chat_template_kwargs") or {})}
    body = {**body, **{name: options.get(name) for name in _ALSO_OPTIONS if body.get(name) is None}}
    if not (given := objects(body, "messages")):
        raise RequestError("The request has no messages.")

    messages = list(_with_results_in_order([_message(message) for message in given]))
    tools = declarations.read_tools(body)
    choice = declarations.read_choice(body, [*tools, *(t for m in messages for t in m["tools"])])
    if choice.stated == "none" and settings.hides_forbidden_tools:
        tools = []
    chat = Chat(messages, tools, choice, effort, _response_format(body), _ending(body, given[-1]))
    if chat.has_begun_answer and chat.response_format:
        raise RequestError(
            "A response format cannot bind an answer that has already begun. "
            "Drop the format, or the text of the last turn."
        )
    return chat


def _message(given: Json) -> Json:
    role = required(given, "role", str, "A message").lower()
    thoughts = [p for p in parts(given) if role == "assistant" and p.get("type") in _THOUGHT_PARTS]
    content = [_part(part) for part in parts(given) if part not in thoughts]
    message = {
        "role": role,
        "content": [part for part in content if part.get("text") != ""],
        "tools": declarations.read_tools(given),
    }
    if message["tools"] and role not in ("system", "developer"):
        raise RequestError(f"Only a system turn can declare tools, and not a {role} turn.")
    if message["tools"] and message["content"]:
        raise RequestError("A turn that declares tools must have no content. Make it two turns.")
    for name in ("name", "tool_call_id"):
        if value := optional(given, name, str):
            message[name] = value
    if role == "assistant":
        message["tool_calls"] = objects(given, "tool_calls")
        message["reasoning_content"] = (
            optional(given, "reasoning_content", str)
            or optional(given, "reasoning", str)
            or "".join(
                optional(p, "thinking", str) or optional(p, "text", str, "") for p in thoughts
            )
        )
    return message


def _part(given: Json) -> Json:
    kind = optional(given, "type", str)
    if kind in _TEXT_FIELDS or (kind is None and "text" in given):
        return text_part(optional(given, _TEXT_FIELDS.get(kind, "text"), str, ""))
    if given.get("image_pil") is not None and not isinstance(given["image_pil"], str | dict):
        return {"type": "image_pil", "image_pil": given["image_pil"]}  # from an offline caller
    if kind in ("image_url", "input_image") or (kind is None and "image_url" in given):
        image = given.get("image_url")
        image = image if isinstance(image, dict) else {"url": image}
        return image_part(required(image, "url", str, "An image"))
    raise RequestError(f"K3 reads text and images, but a message has a {kind!r} part.")


def _with_results_in_order(messages: list[Json]) -> Iterator[Json]:
    """Sorts the results before their images are listed, so that each keeps its own."""
    calls = []
    for role, group in groupby(messages, lambda message: message["role"]):
        run = list(group)
        if role == "assistant":
            calls = read_calls(run[-1])
        yield from map(dict, in_call_order(run, calls)) if role == "tool" else run


def _response_format(body: Mapping[str, Any]) -> Json | None:
    """Returns only the formats that the prompt states."""
    given = optional(body, "response_format", dict, {"type": "text"})
    if (kind := given.get("type")) in ("text", "structural_tag"):
        return None
    if kind == "json_object":
        return {"type": kind}
    if kind != "json_schema":
        raise RequestError(
            f"response_format has the type {kind!r}. Use text, json_object or json_schema."
        )
    if details := optional(given, "json_schema", dict):
        required(details, "name", str, "json_schema")
        optional(details, "strict", bool)
    schema = required(details or given, "schema", dict, "The json_schema in response_format")
    check_depth(schema, "The schema in response_format")
    return {"type": kind, "json_schema": {"schema": schema}}


def _ending(body: Mapping[str, Any], last: Json) -> Any:
    continued = optional(body, "continue_final_message", bool) or optional(last, "partial", bool)
    if continued and last["role"].lower() == "assistant":
        if last.get("tool_calls"):
            raise RequestError("A turn that has called tools cannot be continued.")
        return "continued turn"
    return "new turn" if optional(body, "add_generation_prompt", bool, True) else "no turn"
