"""Reads a request to `/v1/chat/completions`, which is Moonshot's own API."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from k3_plugin.chat.fields import Json, objects, required
from k3_plugin.chat.request import Chat, ChatSettings, normalise
from k3_plugin.chat.tools import function_tool
from k3_plugin.errors import RequestError

_TOOL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,255}")


def read(body: Mapping[str, Any], settings: ChatSettings) -> Chat:
    chat = normalise(body, settings)
    later = [tool for message in body["messages"] for tool in objects(message, "tools")]
    uses = Counter(tool["function"]["name"] for tool in [*objects(body, "tools"), *later])
    for tool in later:  # Moonshot's rules for these are stricter than the hosts' for `tools`
        required(tool, "type", str, "A tool in a system turn")
        if not _TOOL_NAME.fullmatch(name := tool["function"]["name"]):
            raise RequestError(
                f"A system turn names a tool {name!r}. Use up to 256 letters, digits, _ and -, "
                "and start with a letter or _."
            )
        if uses[name] > 1:
            raise RequestError(f"The tool {name!r} is declared twice. Names must be unique.")
    return chat


def stand_in(body: Mapping[str, Any], chat: Chat, ticket: str) -> Json:
    choice = chat.choice
    return {
        "messages": [{"role": "user", "content": ticket}],
        "tools": [function_tool(name, None, None) for name in choice.declared] or None,
        "tool_choice": "required" if choice.forced else "auto" if choice.allowed else "none",
        **dict.fromkeys(("thinking", "reasoning", "reasoning_effort")),
        **dict.fromkeys(("continue_final_message", "add_generation_prompt")),
    }
