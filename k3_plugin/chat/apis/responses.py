"""Reads a request to `/v1/responses`, OpenAI's newer API, by translating it to the chat API."""

import base64
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

from k3_plugin.chat.fields import Json, objects, optional, parts, required
from k3_plugin.chat.request import Chat, ChatSettings, normalise
from k3_plugin.chat.tools import function_tool, limited_choice, named_choice
from k3_plugin.errors import RequestError

# Both hosts turn calls of these shapes back into the items that a client expects.
_SEARCH = "tool_search"
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_QUERY = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}

_CALLS = ("function_call", "custom_tool_call", "tool_search_call")
_RESULTS = ("function_call_output", "custom_tool_call_output")
_BRING_TOOLS = ("tool_search_output", "additional_tools")
# SGLang gives a thought in `encrypted_content` as this prefix, then base64 of zlib.
_PACKED_THOUGHT = "sglang-reasoning-v1."


def read(body: Mapping[str, Any], settings: ChatSettings) -> Chat:
    items, given_tools = input_items(body), objects(body, "tools")
    # With no search, nothing could ever load a deferred tool.
    searches = any(_is_search(tool) for tool in given_tools)
    first_tools = list(_declare(given_tools, with_deferred=not searches))
    instructions = optional(body, "instructions", str)
    messages = [{"role": "system", "content": instructions}] if instructions else []
    messages += _turns(items, first_tools)
    text_format = optional(optional(body, "text", dict, {}), "format", dict)
    translated = {
        "messages": messages,
        "tools": first_tools,
        "tool_choice": _choice(body),
        "parallel_tool_calls": body.get("parallel_tool_calls"),
        "reasoning": body.get("reasoning"),
        "response_format": text_format,
        "chat_template_kwargs": body.get("chat_template_kwargs"),
        "continue_final_message": any(map(_is_unfinished, items[-1:])),
    }
    return normalise(translated, settings)


def stand_in(body: Mapping[str, Any], chat: Chat, ticket: str) -> Json:
    """The host still needs each tool's type and namespace, to say what kind of call it returns."""
    tools = {(tool.get("type"), tool.get("name")): tool for tool in all_tools(body)}
    # vLLM refuses a custom tool's format, which the prompt already states.
    bare = [{key: tool[key] for key in tool if key != "format"} for tool in tools.values()]
    return {"input": ticket, "tools": bare}


def input_items(body: Mapping[str, Any]) -> list[Json]:
    if isinstance(body.get("input"), str):
        return [{"role": "user", "content": body["input"]}]
    return objects(body, "input")


def all_tools(body: Mapping[str, Any]) -> list[Json]:
    owners = [body, *(item for item in input_items(body) if item.get("type") in _BRING_TOOLS)]
    tools = [tool for owner in owners for tool in objects(owner, "tools")]
    for tool in tools:
        required(tool, "type", str, "A tool")
        optional(tool, "name", str)
    return tools


def full_name(namespace: Any, name: Any) -> Any:
    """Names a tool of a namespace for the model, which knows no namespaces."""
    return f"{namespace}__{name}" if namespace else name


def _declare(
    tools: list[Json], with_deferred: bool = True, namespace: Any = None
) -> Iterator[Json]:
    """Skips the tools that a provider would run itself, such as a web search."""
    for tool in tools:
        kind, description = tool.get("type"), optional(tool, "description", str)
        name = full_name(namespace, tool.get("name"))
        if tool.get("defer_loading") and not with_deferred:
            continue
        if kind == "function":
            yield function_tool(name, description, tool.get("parameters"), tool.get("strict"))
        elif kind == "custom" and not namespace:
            if grammar := optional(tool, "format", dict, {}).get("definition"):
                description = f"{description or ''}\n\nThe input's grammar:\n{grammar}".lstrip()
            yield function_tool(name, description, _FREE_TEXT)
        elif kind == "namespace" and not namespace:
            yield from _declare(objects(tool, "tools"), with_deferred, name)
        elif _is_search(tool):
            yield function_tool(_SEARCH, description, tool.get("parameters") or _QUERY)


def _is_search(tool: Json) -> bool:
    return tool.get("type") == _SEARCH and tool.get("execution") == "client"


def _turns(items: list[Json], first_tools: list[Json]) -> list[Json]:
    turns: list[Json] = []
    new_tools: list[Json] = []
    shown = list(first_tools)
    for item in items:
        kind = item.get("type") or "message"
        if new_tools and kind not in (*_RESULTS, *_BRING_TOOLS):  # results must stay together
            turns.append({"role": "system", "tools": new_tools})
            new_tools = []
        if kind in _BRING_TOOLS:
            found = list(_declare(objects(item, "tools")))
            new_tools += [tool for tool in found if tool not in shown]
            shown += found
            if kind == "tool_search_output":
                names = "\n".join(str(tool["function"]["name"]) for tool in found)
                turns.append(_result(item, names))
        elif kind in _RESULTS:
            turns.append(_result(item, item.get("output")))
        elif kind in _CALLS:
            _reply(turns).setdefault("tool_calls", []).append(_call(item))
        elif kind == "reasoning":
            if thought := _thought(item):
                reply = _reply(turns, "content", "tool_calls")
                reply["reasoning"] = reply.get("reasoning", "") + thought
        elif kind == "message" and item.get("role") == "assistant":
            _reply(turns, "content")["content"] = parts(item)
        elif kind == "message":
            turns.append({name: item.get(name) for name in ("role", "content", "name", "tools")})
        else:
            raise RequestError(f"K3 cannot read an input item of the type {kind!r}.")
    return [*turns, {"role": "system", "tools": new_tools}] if new_tools else turns


def _reply(turns: list[Json], *lacking: str) -> Json:
    """Finds or starts the assistant's turn. This API gives each of its pieces as an item."""
    if not turns or turns[-1]["role"] != "assistant" or any(name in turns[-1] for name in lacking):
        turns.append({"role": "assistant"})
    return turns[-1]


def _result(item: Json, content: Any) -> Json:
    return {"role": "tool", "tool_call_id": item.get("call_id"), "content": content}


def _call(item: Json) -> Json:
    name, arguments = full_name(item.get("namespace"), item.get("name")), item.get("arguments")
    if item["type"] == "custom_tool_call":
        arguments = {"input": optional(item, "input", str, "")}
    elif item["type"] == "tool_search_call":
        name = _SEARCH
    return {"id": item.get("call_id") or item.get("id"), "name": name, "arguments": arguments}


def _thought(item: Json) -> str:
    for name in ("content", "summary"):
        if thought := "".join(optional(part, "text", str, "") for part in parts(item, name)):
            return thought
    _, _, packed = optional(item, "encrypted_content", str, "").partition(_PACKED_THOUGHT)
    try:
        data = base64.urlsafe_b64decode(packed)
        return zlib.decompressobj().decompress(data, 100 * len(data)).decode()
    except (ValueError, zlib.error):
        raise RequestError("The encrypted_content of a reasoning item is damaged.") from None


def _is_unfinished(item: Json) -> bool:
    is_text = item.get("type") in (None, "message", "reasoning")
    return is_text and item.get("status") in ("in_progress", "incomplete")


def _choice(body: Mapping[str, Any]) -> Any:
    if not isinstance(given := body.get("tool_choice"), dict):
        return given
    if given.get("type") == "allowed_tools":
        names = [_chosen_name(tool, body) for tool in objects(given, "tools") if "name" in tool]
        return limited_choice(given.get("mode"), names)
    if given.get("type") in ("function", "custom"):
        return named_choice(_chosen_name(optional(given, "function", dict, given), body))
    return "auto"  # it names one of a provider's own tools


def _chosen_name(chosen: Json, body: Mapping[str, Any]) -> Any:
    """A choice may leave out the namespace, if only one has a tool of that name."""
    name, tools = full_name(chosen.get("namespace"), chosen.get("name")), all_tools(body)
    found = [
        name for tool in tools if tool.get("name") == name and tool["type"] != "namespace"
    ] or [
        full_name(tool.get("name"), name)
        for tool in tools
        if any(member.get("name") == name for member in objects(tool, "tools"))
    ]
    return found[0] if len(found) == 1 else name
