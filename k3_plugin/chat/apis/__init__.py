"""One module for each API. Its `read` turns a request's JSON into a `Chat`.

Its `stand_in` gives the fields that the host sees in place of the client's. `handover.py` says why.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from k3_plugin.chat.apis import completions, messages, responses
from k3_plugin.chat.fields import objects, parts
from k3_plugin.chat.request import ChatSettings
from k3_plugin.chat.vocabulary import Vocabulary
from k3_plugin.checkpoint.folder import read_json
from k3_plugin.errors import RequestError

APIS = {"chat": completions, "responses": responses, "messages": messages}

_ONLY_IN_MESSAGES = ("system", "stop_sequences", "output_config")
_BLOCKS = ("tool_use", "tool_result", "thinking", "image")


def prompt_ids(body: Mapping[str, Any], folder: Path, api: str | None = None) -> list[int]:
    """Gives the prompt that a server of the model in `folder` makes of a request.

    With no `api`, the request's fields tell which it is.
    """
    settings = ChatSettings(read_json(folder / "config.json").get("model_type", ""))
    chat = APIS[api or _guess_api(body)].read(body, settings)
    if chat.images:
        raise RequestError("The request has an image, and each host makes its own ids for those.")
    return chat.encode(Vocabulary.load(folder))


def _guess_api(body: Mapping[str, Any]) -> str:
    if "input" in body:
        return "responses"
    blocks = (part.get("type") for message in objects(body, "messages") for part in parts(message))
    is_anthropics = (
        any(name in body for name in _ONLY_IN_MESSAGES)
        or any("input_schema" in tool for tool in objects(body, "tools"))
        or any(kind in _BLOCKS for kind in blocks)
    )
    return "messages" if is_anthropics else "chat"
