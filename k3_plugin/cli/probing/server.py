"""Calls an OpenAI-compatible server, and keeps its key out of every message and report."""

import os
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import urlsplit

import httpx

from k3_plugin.cli.reporting.text import printable
from k3_plugin.errors import K3Error

KEY_VARIABLE = "K3_API_KEY"
# A long prompt on a CPU takes many minutes.
_TIMEOUT = httpx.Timeout(3600, connect=10)

Result = TypeVar("Result")


class ServerError(K3Error):
    """The server was reached, but refused a request or answered it wrongly."""


class Server:
    def __init__(self, url: str, model: str | None = None) -> None:
        self.root = _root_address(url)
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise K3Error(f"{KEY_VARIABLE} holds a character that an HTTP header cannot.")
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        self._http = httpx.Client(headers=headers, timeout=_TIMEOUT)

        card = self._model_card(model)
        self.model: str = card["id"]
        self.host = card["owned_by"] if card.get("owned_by") in ("vllm", "sglang") else None
        context = card.get("max_model_len")
        self.context = context if isinstance(context, int) else None

    def close(self) -> None:
        self._http.close()

    def version(self) -> str | None:
        route = "server_info" if self.host == "sglang" else "version"
        try:
            return self.call(route, lambda reply: str(reply["version"]))
        except ServerError:
            return None

    def call(self, route: str, read: Callable[[Any], Result], body: object = None) -> Result:
        """POSTs `body`, or GETs without one, and returns what `read` makes of the JSON reply."""
        url = f"{self.root}/{route}"
        try:
            response = self._http.request("GET" if body is None else "POST", url, json=body)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            cause = self._quote(str(error))
            raise K3Error(f"{url} did not answer ({cause}). Check that the server is up.") from None
        if response.status_code in (401, 403):
            problem = "refused the key in" if self._key else "needs a key. Put it in"
            raise K3Error(f"{self.root} {problem} {KEY_VARIABLE}.")
        if not response.is_success:
            status = response.status_code
            raise ServerError(f"{url} answered with status {status}: {self._quote(response.text)}")
        try:
            return read(response.json())
        except (AttributeError, LookupError, TypeError, ValueError):
            text = self._quote(response.text)
            raise ServerError(f"{url} gave a reply of an unknown form: {text}") from None

    def _quote(self, text: str) -> str:
        return printable((text.replace(self._key, "***") if self._key else text)[:300])

    def _model_card(self, model: str | None) -> dict[str, Any]:
        cards = self.call("v1/models", lambda reply: {str(c["id"]): c for c in reply["data"]})
        if model is None and len(cards) == 1:
            (model,) = cards
        if model is None or model not in cards:
            names = self._quote(", ".join(cards)) or "no model"
            raise K3Error(f"{self.root} serves {names}. Choose with --served-model-name.")
        return cards[model]


def cached_tokens(usage: Any) -> int | None:
    """Reads a reply's count of cached prompt tokens, which not every server gives."""
    return (usage.get("prompt_tokens_details") or {}).get("cached_tokens")


def _root_address(url: str) -> str:
    """Checks `--url` and drops its `/v1`. A bad URL may hold a key, so it is never shown."""
    try:
        parts = urlsplit(url.strip())
        sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        sound = False
    if not sound:
        raise K3Error("--url must look like http://localhost:8000.")
    if "@" in url or parts.query or parts.fragment:
        raise K3Error(f"--url must not hold a password or a query. Put a key in {KEY_VARIABLE}.")
    return parts.geturl().rstrip("/").removesuffix("/v1")
