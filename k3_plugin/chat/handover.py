"""Reads a chat before the host does, and hands it to the host's renderer by a ticket.

Each host's request classes drop, add and reword fields, and each in its own way. So the host gets
a stand-in: the client's request, with a ticket where the conversation was. It checks and applies
all the rest, such as the sampling options, and the adapter trades the ticket for the `Chat`.
"""

from collections.abc import Mapping
from typing import Any
from uuid import uuid4
from weakref import WeakValueDictionary

from k3_plugin.chat.apis import APIS, responses
from k3_plugin.chat.fields import Json, optional
from k3_plugin.chat.request import Chat, ChatSettings

_TICKET = "k3_ticket"
_ROUTES = {
    "/v1/chat/completions": "chat",
    "/tokenize": "chat",
    "/invocations": "chat",
    "/v1/responses": "responses",
    "/v1/messages": "messages",
    "/v1/messages/count_tokens": "messages",
}

_CHATS: WeakValueDictionary[str, Chat] = WeakValueDictionary()
# The input of each stored response. The host's store has only its stand-in, and its output.
_STORED_INPUTS: dict[str, list[Json]] = {}


def api_of(path: str) -> str | None:
    """Names the API of a route, or returns None if it takes no chats."""
    path = path.removesuffix("/render")
    return next((api for route, api in _ROUTES.items() if path.endswith(route)), None)


def hand_over(
    api: str, body: Any, settings: ChatSettings, store: Mapping[str, Any] | None
) -> Chat | None:
    """Turns `body` into its stand-in. The ticket is good while the caller keeps the result.

    `store` is the host's map of stored responses, if it keeps any.
    """
    conversation = "input" if api == "responses" else "messages"
    if not isinstance(body, dict) or body.get(conversation) is None:
        return None
    if api == "responses" and not _add_history(body, store):
        return None  # the host reports the unknown id
    chat = APIS[api].read(body, settings)
    if api == "responses" and store is not None and body.get("store") is not False:
        body["request_id"] = optional(body, "request_id", str) or f"resp_{uuid4().hex}"
        _STORED_INPUTS[body["request_id"]] = responses.input_items(body)

    _CHATS[ticket := uuid4().hex] = chat
    for name, value in APIS[api].stand_in(body, chat, ticket).items():
        body[name] = value
        if value is None:
            del body[name]
    options = dict.fromkeys(("thinking", "enable_thinking"), chat.opens_thought) | {_TICKET: ticket}
    body["chat_template_kwargs"] = (body.get("chat_template_kwargs") or {}) | options
    return chat


def find_chat(options: Mapping[str, Any] | None, text: Any = None) -> Chat | None:
    """Trades a ticket, from a stand-in's `chat_template_kwargs` or else its message's text."""
    ticket = (options or {}).get(_TICKET, text)
    return _CHATS.get(ticket) if isinstance(ticket, str) else None


def _add_history(body: Json, store: Mapping[str, Any] | None) -> bool:
    if (previous := optional(body, "previous_response_id", str)) is None:
        return True
    if store is None or previous not in store:
        return False
    output = [item.model_dump() for item in store[previous].output]
    body["input"] = [*_STORED_INPUTS[previous], *output, *responses.input_items(body)]
    return True
