"""The RAM, disk and remote tiers. None of them checks a record: the reader does."""

from collections.abc import Collection, Sequence
from typing import Protocol

from k3_plugin.cache.faults import TierLabel
from k3_plugin.cache.format.keys import Key
from k3_plugin.cache.format.record import Record
from k3_plugin.cache.format.regions import Region


class Tier(Protocol):
    """A place that holds records. Each method is thread-safe, and may raise `CacheError`."""

    label: TierLabel

    def regions(self, keys: Sequence[Key]) -> Sequence[Collection[Region]]: ...

    def read(self, key: Key, region: Region, size: int) -> Record:
        """Read a record that should have `size` bytes, without reading much more than that."""

    def discard(self, key: Key, region: Region) -> None:
        """Forget a bad record, so that a good one is written in its place."""
