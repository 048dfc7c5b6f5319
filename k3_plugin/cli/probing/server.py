"""A client of an OpenAI-compatible server. Its key never reaches a message or a report."""

import os
from typing import Any
from urllib.parse import urlsplit

import httpx

from k3_plugin.cli.reporting.text import printable
from k3_plugin.errors import K3Error

KEY_VARIABLE = "K3_API_KEY"
# A long prompt on a CPU takes many minutes.
_TIMEOUT = httpx.Timeout(3600, connect=10)


class ServerError(K3Error):
    """The server was reached, but refused a request or answered it wrongly."""


class Server:
    def __init__(self, url: str, model: str | None = None) -> None:
        self.root, self.api = _addresses(url)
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
        try:
            page = "server_info" if self.host == "sglang" else "version"
            return str(self.call(f"{self.root}/{page}")["version"])
        except (ServerError, KeyError):
            return None

    def call(self, url: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        try:
            response = self._http.request("GET" if body is None else "POST", url, json=body)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise K3Error(
                f"{url} did not answer ({self._quote(str(error))}). Check that the server is up."
            ) from None
        if response.status_code in (401, 403):
            problem = "refused the key in" if self._key else "needs a key. Put it in"
            raise K3Error(f"{self.root} {problem} {KEY_VARIABLE}.")
        if not response.is_success:
            raise ServerError(
                f"{url} answered with status {response.status_code}: {self._quote(response.text)}"
            )
        try:
            reply = response.json()
        except ValueError:
            reply = None
        if not isinstance(reply, dict):
            raise self.unexpected(url, response.text)
        return reply

    def unexpected(self, url: str, reply: object) -> ServerError:
        return ServerError(f"{url} gave a reply of an unknown form: {self._quote(str(reply))}")

    def _quote(self, text: str) -> str:
        return printable((text.replace(self._key, "***") if self._key else text)[:300])

    def _model_card(self, model: str | None) -> dict[str, Any]:
        reply = self.call(url := f"{self.api}/models")
        try:
            cards = {str(card["id"]): card for card in reply["data"]}
        except (KeyError, TypeError):
            raise self.unexpected(url, reply) from None
        if model is None and len(cards) == 1:
            (model,) = cards
        if model is None or model not in cards:
            names = self._quote(", ".join(cards)) or "no model"
            raise K3Error(f"{self.root} serves {names}. Choose with --served-model-name.")
        return cards[model]


def _addresses(url: str) -> tuple[str, str]:
    """The server's root, and that of its OpenAI API. A bad URL may hold a key, so is not shown."""
    try:
        parts = urlsplit(url.strip())
        sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        sound = False
    if not sound:
        raise K3Error("--url must look like http://localhost:8000.")
    if "@" in url or parts.query or parts.fragment:
        raise K3Error(f"--url must not hold a password or a query. Put a key in {KEY_VARIABLE}.")
    root = parts.geturl().rstrip("/").removesuffix("/v1")
    return root, f"{root}/v1"
