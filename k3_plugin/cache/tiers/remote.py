"""The tier that machines share. A server that fails is left alone until it answers again."""

import contextlib
import threading
from collections.abc import Collection, Iterator, Sequence
from typing import Protocol
from urllib.parse import parse_qs, unquote, urlsplit

import numpy as np

from k3_plugin.cache.keys import Key
from k3_plugin.cache.metrics import CacheFault, Metrics
from k3_plugin.cache.pieces import Piece
from k3_plugin.cache.record import Record

_PROBE_SECONDS = 1.0


class Client(Protocol):
    """Values by group and name. A group is a key in hex, and a name is a piece's."""

    def names(self, groups: Sequence[str]) -> Sequence[Sequence[str]]: ...

    def get(self, group: str, name: str, limit: int) -> bytes | None:
        """None if it is absent. A value over `limit` bytes need not be returned whole."""

    def put(self, group: str, name: str, value: memoryview) -> None: ...

    def delete(self, group: str, name: str) -> None: ...


class RemoteTier:
    name = "remote"

    def __init__(self, url: str, timeout: float, metrics: Metrics) -> None:
        parts = urlsplit(url)
        self.address = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        passwords = [parts.password or "", *parse_qs(parts.query).get("password", ())]
        self._passwords = {form for word in passwords if word for form in (word, unquote(word))}
        self._client = _connect(url, timeout)
        self._metrics = metrics
        self._down, self._closed = threading.Lock(), threading.Event()
        # Rises whenever the server may have lost something, so that writers check again.
        self.doubts = 0

    def pieces(self, keys: Sequence[Key]) -> Sequence[Collection[Piece]]:
        with self._calling():
            listed = self._client.names([key.hex() for key in keys])
        return [[piece for name in names if (piece := Piece.named(name))] for names in listed]

    def read(self, key: Key, piece: Piece, size: int) -> Record:
        with self._calling():
            value = self._client.get(key.hex(), piece.name, size + 1)
        if value is None:
            raise CacheFault("gone", f"{self.address} no longer has a record")
        return np.frombuffer(value, np.uint8)

    def write(self, key: Key, piece: Piece, record: Record) -> None:
        with self._calling(writes=True):
            self._client.put(key.hex(), piece.name, record.data)

    def discard(self, key: Key, piece: Piece) -> None:
        self.doubts += 1
        with self._calling(writes=True):
            self._client.delete(key.hex(), piece.name)

    def close(self) -> None:
        self._closed.set()

    @contextlib.contextmanager
    def _calling(self, writes: bool = False) -> Iterator[None]:
        if self._down.locked():
            raise CacheFault("remote_down", f"{self.address} is not answering")
        try:
            yield
        except Exception as error:  # each client library has a family of its own
            detail = f"{self.address}: {type(error).__name__}: {str(error).partition(chr(10))[0]}"
            for password in self._passwords:
                detail = detail.replace(password, "***")
            self.doubts += 1
            # A server that is full, or that we may only read, still serves restores.
            if writes and self._answers():
                raise CacheFault("remote_refused", detail) from None
            if self._down.acquire(blocking=False):
                threading.Thread(target=self._await_recovery, daemon=True).start()
            raise CacheFault("remote_down", detail) from None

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


def _connect(url: str, timeout: float) -> Client:
    if urlsplit(url).scheme == "s3":
        from k3_plugin.cache.tiers.s3 import S3Client

        return S3Client(url, timeout)

    from k3_plugin.cache.tiers.valkey import ValkeyClient

    return ValkeyClient(url, timeout)
