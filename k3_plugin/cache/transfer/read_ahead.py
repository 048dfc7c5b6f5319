"""Reads a batch of records from the remote tier in one round trip, ahead of their use."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from k3_plugin.cache.faults import TierLabel
from k3_plugin.cache.format.arrays import Layout
from k3_plugin.cache.format.keys import Key
from k3_plugin.cache.format.record import Record, record_bytes
from k3_plugin.cache.format.regions import Region, cover_of, covers
from k3_plugin.cache.tiers.remote import RemoteTier


class ReadAhead:
    """Stands in for the remote tier. When it is first asked for a key, it reads from there on.

    It guesses that each key is cut into the same records as the last, and lists only where not.
    """

    label = TierLabel.REMOTE

    def __init__(
        self, remote: RemoteTier, layout: Layout, batch: Sequence[tuple[Key, Region]]
    ) -> None:
        self._remote, self._layout, self._batch = remote, layout, batch
        self._records: dict[Key, dict[Region, Record]] = defaultdict(dict)
        self._listed: dict[Key, Collection[Region]] = {}

    def regions(self, keys: Sequence[Key]) -> Sequence[Collection[Region]]:
        if self._batch:
            first = [key for key, _ in self._batch].index(keys[0])
            self._fill(self._batch[first:])
            self._batch = ()
        return [self._listed.get(key, self._records[key]) for key in keys]

    def read(self, key: Key, region: Region, size: int) -> Record:
        record = self._records[key].get(region)
        return self._remote.read(key, region, size) if record is None else record

    def discard(self, key: Key, region: Region) -> None:
        self._remote.discard(key, region)

    def _fill(self, batch: Sequence[tuple[Key, Region]]) -> None:
        guesses = self._remote.last_covers
        self._get([(key, region) for key, wanted in batch for region in guesses.get(wanted, ())])

        lacking = [(key, wanted) for key, wanted in batch if not covers(self._records[key], wanted)]
        keys = list({key for key, _ in lacking})
        self._listed = dict(zip(keys, self._remote.regions(keys), strict=True))
        found = []
        for key, wanted in lacking:
            guesses[wanted] = cover_of(filter(self._layout.has, self._listed[key]), wanted)
            found += [(key, region) for region in guesses[wanted]]
        self._get(found)

    def _get(self, records: Sequence[tuple[Key, Region]]) -> None:
        new = [(key, at) for key, at in dict.fromkeys(records) if at not in self._records[key]]
        values = self._remote.read_batch([(k, at, record_bytes(self._layout, at)) for k, at in new])
        for (key, region), record in zip(new, values, strict=True):
            if record is not None:
                self._records[key][region] = record
