"""The tier that machines share. After a failure it only probes the server, until that answers."""

import contextlib
import threading
from collections.abc import Collection, Iterator, Sequence
from typing import Protocol
from urllib.parse import parse_qs, unquote, urlsplit

import numpy as np

from k3_plugin.cache.faults import CacheError, Fault, TierLabel
from k3_plugin.cache.format.keys import Key
from k3_plugin.cache.format.record import Record
from k3_plugin.cache.format.regions import Region
from k3_plugin.cache.metrics import Metrics
from k3_plugin.cache.settings import CacheSettings

_PROBE_SECONDS = 1.0


class Client(Protocol):
    """Stores values by group and name. A group is a key in hex, and a name is a region's."""

    def names(self, groups: Sequence[str]) -> Sequence[Sequence[str]]: ...

    def get(self, group: str, name: str, limit: int) -> bytes | None:
        """Return a value, or None if it is absent. One over `limit` bytes may be cut short."""

    def put(self, group: str, name: str, value: memoryview) -> None: ...

    def delete(self, group: str, name: str) -> None: ...


class RemoteTier:
    label = TierLabel.REMOTE

    def __init__(self, settings: CacheSettings, metrics: Metrics) -> None:
        parts = urlsplit(url := settings.remote or "")
        self.address = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        passwords = [parts.password or "", *parse_qs(parts.query).get("password", ())]
        self._passwords = {form for word in passwords if word for form in (word, unquote(word))}
        self._client, self._metrics = _connect(url, settings), metrics
        self._down, self._closed = threading.Lock(), threading.Event()
        # Rises whenever the server may have lost something, so that writers check again.
        self.suspected_losses = 0

    def regions(self, keys: Sequence[Key]) -> Sequence[Collection[Region]]:
        with self._calling():
            listed = self._client.names([key.hex() for key in keys])
        return [[region for name in names if (region := Region.named(name))] for names in listed]

    def read(self, key: Key, region: Region, size: int) -> Record:
        with self._calling():
            value = self._client.get(key.hex(), region.name, size + 1)
        if value is None:
            raise CacheError(Fault.GONE, f"{self.address} no longer has a record")
        return np.frombuffer(value, np.uint8)

    def write(self, key: Key, region: Region, record: Record) -> None:
        with self._calling(writes=True):
            self._client.put(key.hex(), region.name, record.data)

    def discard(self, key: Key, region: Region) -> None:
        self.suspected_losses += 1
        with self._calling(writes=True):
            self._client.delete(key.hex(), region.name)

    def close(self) -> None:
        self._closed.set()

    @contextlib.contextmanager
    def _calling(self, writes: bool = False) -> Iterator[None]:
        if self._down.locked():
            raise CacheError(Fault.REMOTE_DOWN, f"{self.address} is not answering")
        try:
            yield
        except Exception as error:  # each client library has a family of its own
            detail = f"{self.address}: {type(error).__name__}: {str(error).partition(chr(10))[0]}"
            for password in self._passwords:
                detail = detail.replace(password, "***")
            self.suspected_losses += 1
            # A server that is full, or that we may only read, still serves restores.
            if writes and self._answers():
                raise CacheError(Fault.REMOTE_REFUSED, detail) from None
            if self._down.acquire(blocking=False):
                threading.Thread(target=self._await_recovery, daemon=True).start()
            raise CacheError(Fault.REMOTE_DOWN, detail) from None

    def _answers(self) -> bool:
        with contextlib.suppress(Exception):
            self._client.names(["probe"])
            return True
        return False

    def _await_recovery(self) -> None:
        while not self._closed.wait(_PROBE_SECONDS):
            if self._answers():
                self._metrics.logger.warning("k3 cache, remote: %s is back", self.address)
                self._down.release()
                return


def _connect(url: str, settings: CacheSettings) -> Client:
    if urlsplit(url).scheme == "s3":
        from k3_plugin.cache.tiers.s3 import S3Client

        return S3Client(url, settings.timeout, settings.s3_endpoints)

    from k3_plugin.cache.tiers.valkey import ValkeyClient

    return ValkeyClient(url, settings.timeout)
