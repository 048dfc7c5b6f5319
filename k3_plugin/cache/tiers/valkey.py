"""Stores records in Valkey or Redis. A key's records share a hash, and are evicted together."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any
from urllib.parse import unquote, urlsplit

from valkey import ResponseError, Valkey, ValkeyCluster

from k3_plugin.errors import K3Error

_PATH = re.compile(r"(?:/(?P<database>\d+)(?=/|$))?/*(?P<prefix>[\w.:/-]*?)/*", re.ASCII)
_SCAN_BATCH = 1000


class ValkeyClient:
    def __init__(self, url: str, timeout: float) -> None:
        parts = urlsplit(url)
        if not (path := _PATH.fullmatch(unquote(parts.path))):
            raise K3Error("The prefix in K3_CACHE_REMOTE may hold only letters, digits and _.:/-")
        self._prefix = f"{path['prefix']}:k3:v1:" if path["prefix"] else "k3:v1:"
        database = f"/{path['database']}" if path["database"] else ""
        self._url = f"{parts.scheme}://{parts.netloc}{database}?{parts.query}"
        self._timeouts = {"socket_timeout": timeout, "socket_connect_timeout": timeout}
        self._connected: Any = None
        try:
            self._named: Any = Valkey.from_url(self._url, **self._timeouts)
        except ValueError:  # its message may quote the password
            raise K3Error("K3_CACHE_REMOTE has an option that Valkey's client rejects.") from None

    def names(self, groups: Sequence[str]) -> Sequence[Sequence[str]]:
        listed = self._run("hkeys", zip(groups))
        return [[name.decode(errors="replace") for name in names] for names in listed]

    def get(self, wanted: Sequence[tuple[str, str, int]]) -> Sequence[Any]:
        return self._run("hget", [(group, name) for group, name, _ in wanted])

    def put(self, values: Sequence[tuple[str, str, memoryview]]) -> None:
        self._run("hset", values)

    def delete(self, values: Sequence[tuple[str, str]]) -> None:
        self._run("hdel", values)

    def scan(self) -> Iterator[tuple[str, Sequence[str]]]:
        keys = self._server.scan_iter(f"{self._prefix}*", count=_SCAN_BATCH, _type="hash")
        groups = (key.decode(errors="replace").removeprefix(self._prefix) for key in keys)
        while batch := list(islice(groups, _SCAN_BATCH)):
            yield from zip(batch, self.names(batch), strict=True)

    @property
    def _server(self) -> Any:
        if self._connected is None:
            self._connected = self._connect()
        return self._connected

    def _connect(self) -> Any:
        """Ask the named server whether it is part of a cluster. Any user may send HELLO."""
        try:
            greeting = self._named.execute_command("HELLO")
        except ResponseError:  # a proxy, which hides any cluster behind it
            return self._named
        if b"cluster" not in (greeting.values() if isinstance(greeting, dict) else greeting):
            return self._named
        # A cluster that has lost some of its slots still serves the rest.
        return ValkeyCluster.from_url(self._url, require_full_coverage=False, **self._timeouts)

    def _run(self, command: str, calls: Iterable[Any]) -> list[Any]:
        batch = self._server.pipeline(transaction=False)
        for group, *arguments in calls:
            getattr(batch, command)(self._prefix + group, *arguments)
        return batch.execute()
