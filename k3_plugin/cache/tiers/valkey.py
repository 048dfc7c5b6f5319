"""Stores records in Valkey or Redis. A key's records share a hash, and are evicted together."""

from collections.abc import Sequence
from typing import Any

from valkey import Valkey

from k3_plugin.errors import K3Error

_PREFIX = "k3:v1:"


class ValkeyClient:
    def __init__(self, url: str, timeout: float) -> None:
        scheme, rest = url.split(":", 1)
        try:
            self._server: Any = Valkey.from_url(
                f"{scheme.lower()}:{rest}", socket_timeout=timeout, socket_connect_timeout=timeout
            )
        except ValueError:  # its message may quote the password
            raise K3Error("K3_CACHE_REMOTE has an option that Valkey's client rejects.") from None

    def names(self, groups: Sequence[str]) -> Sequence[Sequence[str]]:
        batch = self._server.pipeline(transaction=False)
        for group in groups:
            batch.hkeys(_PREFIX + group)
        return [[name.decode(errors="replace") for name in names] for names in batch.execute()]

    def get(self, group: str, name: str, limit: int) -> bytes | None:
        return self._server.hget(_PREFIX + group, name)

    def put(self, group: str, name: str, value: memoryview) -> None:
        self._server.hset(_PREFIX + group, name, value)

    def delete(self, group: str, name: str) -> None:
        self._server.hdel(_PREFIX + group, name)
