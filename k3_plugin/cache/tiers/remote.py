"""The tier that machines share. After a failure it only probes the server, until that answers."""

import contextlib
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Protocol
from urllib.parse import parse_qs, unquote, urlsplit

import numpy as np

from k3_plugin.cache.faults import CacheError, Fault, TierLabel
from k3_plugin.cache.format.keys import Key
from k3_plugin.cache.format.record import Record
from k3_plugin.cache.format.regions import Region, regions_named
from k3_plugin.cache.metrics import Metrics
from k3_plugin.cache.settings import CacheSettings

_PROBE_SECONDS = 1.0


class Client(Protocol):
    """Stores values by group and name. A group is a key in hex, and a name a region's or a mark's.

    Each method takes a batch, and waits for about one round trip.
    """

    def names(self, groups: Sequence[str]) -> Sequence[Sequence[str]]: ...

    def get(self, wanted: Sequence[tuple[str, str, int]]) -> Sequence[Any]:
        """Return each value's bytes, or None. One over its size limit may be cut short."""

    def put(self, values: Sequence[tuple[str, str, memoryview]]) -> None: ...

    def delete(self, values: Sequence[tuple[str, str]]) -> None: ...

    def scan(self) -> Iterator[tuple[str, Sequence[str]]]:
        """Yield every group with its names."""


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
        # The records that last covered each region. The next key most likely has the same.
        self.last_covers: dict[Region, list[Region]] = {}

    @property
    def is_down(self) -> bool:
        return self._down.locked()

    def names(self, keys: Sequence[Key]) -> Sequence[Sequence[str]]:
        """Return the names of each key's records and marks."""
        if not keys:
            return []
        with self._calling():
            return self._client.names([key.hex() for key in keys])

    def regions(self, keys: Sequence[Key]) -> Sequence[Collection[Region]]:
        return [regions_named(names) for names in self.names(keys)]

    def read(self, key: Key, region: Region, size: int) -> Record:
        if (record := self.read_batch([(key, region, size)])[0]) is None:
            raise CacheError(Fault.GONE, f"{self.address} no longer has a record")
        return record

    def read_batch(self, wanted: Sequence[tuple[Key, Region, int]]) -> list[Record | None]:
        if not wanted:
            return []
        started = time.perf_counter()
        with self._calling():
            values = self._client.get([(key.hex(), at.name, size + 1) for key, at, size in wanted])
        records = [None if value is None else np.frombuffer(value, np.uint8) for value in values]
        size = sum(len(record) for record in records if record is not None)
        self._metrics.moved(self.label, "read", size, started)
        return records

    def write(self, key: Key, region: Region, record: Record) -> None:
        self.write_batch([(key, region.name, record.data)])

    def write_batch(self, values: Sequence[tuple[Key, str, memoryview]]) -> None:
        """Store records and marks, by their names."""
        if values:
            started = time.perf_counter()
            with self._calling(writes=True):
                self._client.put([(key.hex(), name, value) for key, name, value in values])
            self._metrics.moved(self.label, "write", sum(len(v) for *_, v in values), started)

    def discard(self, key: Key, region: Region) -> None:
        self.delete_batch([(key, region.name)])

    def delete_batch(self, values: Sequence[tuple[Key, str]]) -> None:
        if values:
            self.suspected_losses += 1
            with self._calling(writes=True):
                self._client.delete([(key.hex(), name) for key, name in values])

    def scan(self) -> Iterator[tuple[Key, Sequence[str]]]:
        """Yield every key on the server, with its names."""
        with self._calling():
            for group, names in self._client.scan():
                if len(group) == 64 and not group.strip("0123456789abcdef"):
                    yield bytes.fromhex(group), names

    def close(self) -> None:
        self._closed.set()

    @contextlib.contextmanager
    def _calling(self, writes: bool = False) -> Iterator[None]:
        if self.is_down:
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
