"""Places that hold records. None of them checks a record: the reader does."""

from collections.abc import Collection, Sequence
from typing import Protocol

from k3_plugin.cache.keys import Key
from k3_plugin.cache.pieces import Piece
from k3_plugin.cache.record import Record

TIER_NAMES = ("ram", "disk", "remote")  # fastest first


class Tier(Protocol):
    """Every method is thread-safe, and raises `CacheFault` where the tier fails."""

    name: str

    def pieces(self, keys: Sequence[Key]) -> Sequence[Collection[Piece]]: ...

    def read(self, key: Key, piece: Piece, size: int) -> Record:
        """A record should have `size` bytes, and no tier reads much more than that."""

    def discard(self, key: Key, piece: Piece) -> None:
        """Forget a bad record, so that a good one is written in its place."""
