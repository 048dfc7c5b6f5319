"""The records that this process wrote or read last, already verified."""

import threading
from collections import OrderedDict
from collections.abc import Collection, Sequence

from k3_plugin.cache.faults import CacheError, Fault, TierLabel
from k3_plugin.cache.format.keys import Key
from k3_plugin.cache.format.record import Record
from k3_plugin.cache.format.regions import Region


class RamTier:
    """Saves rereading the lower tiers. Look-ups skip it, as it is private to one rank."""

    label = TierLabel.RAM

    def __init__(self, budget: int) -> None:
        self.budget, self.size = budget, 0
        self._records: OrderedDict[Key, dict[Region, Record]] = OrderedDict()
        self._lock = threading.Lock()

    def regions(self, keys: Sequence[Key]) -> Sequence[Collection[Region]]:
        with self._lock:
            return [list(self._records.get(key, ())) for key in keys]

    def read(self, key: Key, region: Region, size: int) -> Record:
        with self._lock:
            if region not in self._records.get(key, ()):
                raise CacheError(Fault.GONE, "a record was evicted as it was being read")
            self._records.move_to_end(key)
            return self._records[key][region]

    def write(self, key: Key, region: Region, record: Record) -> None:
        if len(record) > self.budget:
            return
        with self._lock:
            held = self._records.setdefault(key, {})
            self.size += len(record) - len(held.get(region, ()))
            held[region] = record
            self._records.move_to_end(key)
            while self.size > self.budget:
                self.size -= sum(map(len, self._records.popitem(last=False)[1].values()))

    def clear(self) -> None:
        with self._lock:
            self._records.clear()
            self.size = 0

    def discard(self, key: Key, region: Region) -> None:
        with self._lock:
            self.size -= len(self._records.get(key, {}).pop(region, ()))
