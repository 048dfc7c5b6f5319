"""Reads a request to `/v1/messages`, Anthropic's API, by translating it to the chat API."""

from collections.abc import Iterator, Mapping
from typing import Any

from k3_plugin.chat.arguments import spell_as_generated
from k3_plugin.chat.fields import Json, image_part, objects, optional, parts, required, text_part
from k3_plugin.chat.request import Chat, ChatSettings, normalise
from k3_plugin.chat.tools import function_tool, limited_choice, named_choice
from k3_plugin.errors import RequestError

# Claude Code starts its system prompt with this line. It changes, so no prefix would ever hit.
_BILLING_LINE = "x-anthropic-billing-header"
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
# A client writes values of these types back as the model wrote them.
_ONE_SPELLING = ("string", "boolean", "integer", "null")


def read(body: Mapping[str, Any], settings: ChatSettings) -> Chat:
    toolbox, given = _Toolbox(objects(body, "tools")), objects(body, "messages")
    first_tools = toolbox.take_new()
    last_user = max((at for at, m in enumerate(given) if m.get("role") == "user"), default=-1)
    messages = list(_turns({"role": "system", "content": body.get("system")}, toolbox))
    for position, message in enumerate(given):
        if message.get("clear_at") != "next_user_message" or position > last_user:
            messages += _turns(message, toolbox)

    output, choice = (
        optional(body, "output_config", dict, {}),
        optional(body, "tool_choice", dict, {}),
    )
    schema = optional(output, "format", dict, {}).get("schema")
    translated = {
        "messages": messages if given else [],
        "tools": first_tools,
        "tool_choice": _choice(choice, toolbox),
        "parallel_tool_calls": not optional(choice, "disable_parallel_tool_use", bool),
        "thinking": body.get("thinking"),
        "reasoning_effort": output.get("effort"),
        "response_format": None if schema is None else {"type": "json_schema", "schema": schema},
        "chat_template_kwargs": body.get("chat_template_kwargs"),
        # In this API, a last turn of the assistant's is the start of the reply.
        "continue_final_message": bool(messages) and not messages[-1].get("tool_calls"),
    }
    chat = normalise(translated, settings)
    tools = chat.choice.allowed
    chat.respelt_tools = frozenset(name for name in tools if _may_be_respelt(tools[name]))
    return chat


def stand_in(body: Mapping[str, Any], chat: Chat, ticket: str) -> Json:
    choice, thinking = chat.choice, body.get("thinking") or {}
    kind = "any" if choice.forced else "auto" if choice.allowed else "none"
    output = {"format": (body.get("output_config") or {}).get("format")}
    return {
        "system": None,
        "messages": [{"role": "user", "content": ticket}],
        "tools": [{"name": name, "input_schema": {}} for name in choice.declared] or None,
        "tool_choice": {"type": kind, "disable_parallel_tool_use": not choice.parallel},
        # The host may enforce a budget of tokens.
        "thinking": thinking if chat.opens_thought and thinking.get("budget_tokens") else None,
        "output_config": output if chat.response_format else None,
    }


class _Toolbox:
    """Tracks the tools that the model has been shown. A deferred one is shown once it is named."""

    def __init__(self, tools: list[Json]) -> None:
        self.known: dict[str, Json] = {}
        self.shown: dict[str, Json] = {}
        self.removed: set[str] = set()
        self._new: list[Json] = []
        for tool in tools:
            self.define(tool, show=not tool.get("defer_loading"))

    def define(self, tool: Json, show: bool = True) -> None:
        if tool.get("type") not in (None, "custom"):
            return  # Anthropic's own tools, such as its web search, have no schema to show
        name = required(tool, "name", str, "A tool")
        schema = required(tool, "input_schema", dict, f"The tool {name}")
        self.known[name] = function_tool(name, tool.get("description"), schema, tool.get("strict"))
        if show:
            self.show(name)

    def show(self, name: str) -> None:
        self.removed.discard(name)
        if name in self.known and self.shown.get(name) != self.known[name]:
            self.shown[name] = self.known[name]
            self._new.append(self.known[name])

    def change(self, block: Json) -> None:
        tool = required(block, "tool", dict, f"A {block['type']} block")
        if tool.get("type") == "tool_definition":
            self.define(required(tool, "definition", dict, "A tool_definition"))
        elif (name := _referred_name(tool)) not in self.known:
            raise RequestError(f"A {block['type']} block names {name!r}, which is not a tool.")
        elif block["type"] == "tool_removal":
            self.removed.add(name)
        else:
            self.show(name)

    def take_new(self) -> list[Json]:
        new, self._new = self._new, []
        return new


def _turns(message: Json, toolbox: _Toolbox) -> Iterator[Json]:
    if (role := message.get("role")) not in ("user", "assistant", "system"):
        raise RequestError(f"A message has the role {role!r}. Use user, assistant or system.")
    content: list[Json] = []
    calls: list[Json] = []
    thought, has_results = "", False
    for block in parts(message):
        kind = block.get("type")
        if kind == "tool_result" and role == "user":
            has_results = True
            result = [part for inner in parts(block) for part in _parts(inner, toolbox)]
            call_id = block.get("tool_use_id") or block.get("id")
            yield {"role": "tool", "tool_call_id": call_id, "content": result}
        elif kind == "tool_use" and role == "assistant":
            call_id = optional(block, "id", str, "")
            arguments = spell_as_generated(optional(block, "input", dict, {}), call_id)
            calls.append({"id": call_id, "name": block.get("name"), "arguments": arguments})
        elif kind in ("thinking", "redacted_thinking"):
            thought += optional(block, "thinking", str, "")
        elif kind in ("tool_addition", "tool_removal") and role == "system":
            toolbox.change(block)
        elif role != "system" or not optional(block, "text", str, "").startswith(_BILLING_LINE):
            content += _parts(block, toolbox)

    if new_tools := toolbox.take_new():
        yield {"role": "system", "tools": new_tools}
    is_empty = all(part.get("text") == "" for part in content)
    if role == "assistant" or not is_empty or (role == "user" and not has_results):
        yield {"role": role, "content": content, "reasoning": thought, "tool_calls": calls}


def _parts(block: Json, toolbox: _Toolbox) -> list[Json]:
    kind = block.get("type")
    if kind == "text":
        return [block]
    if kind == "tool_reference":
        toolbox.show(name := _referred_name(block))
        return [text_part(name)]
    if kind == "search_result":
        heading = "".join(f"{block[key]}\n" for key in ("title", "source") if block.get(key))
        return [text_part(heading), *parts(block)]
    source = optional(block, "source", dict, {})
    if kind == "document" and source.get("type") == "text":
        return [text_part(required(source, "data", str, "A document"))]
    if kind == "image" and source.get("type") == "url":
        return [image_part(required(source, "url", str, "An image"))]
    if kind == "image":
        data = required(source, "data", str, "An image's source")
        return [
            image_part(f"data:{optional(source, 'media_type', str, 'image/png')};base64,{data}")
        ]
    raise RequestError(f"K3 reads text and images, but a message has a {kind!r} block.")


def _referred_name(reference: Json) -> str:
    return optional(reference, "tool_name", str) or required(reference, "name", str, "A reference")


def _choice(given: Json, toolbox: _Toolbox) -> Any:
    if (kind := optional(given, "type", str, "auto")) == "tool":
        return named_choice(given.get("name"))
    mode = _CHOICES.get(kind, kind)
    if toolbox.removed:  # the prompt keeps the declaration, and so its prefix
        return limited_choice(mode, [n for n in toolbox.shown if n not in toolbox.removed])
    return mode


def _may_be_respelt(function: Json) -> bool:
    properties = function.get("parameters", {}).get("properties")
    if not (isinstance(properties, dict) and properties):
        return True
    return not all(
        isinstance(schema, dict) and schema.get("type") in _ONE_SPELLING
        for schema in properties.values()
    )
