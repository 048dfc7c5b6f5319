"""Keeps records in `K3_CACHE_DIR`, within a budget."""

import os
import shutil
import time
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from k3_plugin.cache.faults import CacheError, Fault, TierLabel
from k3_plugin.cache.format.keys import Chain, Key
from k3_plugin.cache.format.record import Header, Record
from k3_plugin.cache.format.regions import Kind, Region
from k3_plugin.cache.tiers.eviction import ConversationLru, touch
from k3_plugin.cache.tiers.folder import Folder, as_faults
from k3_plugin.cache.tiers.index import Index, disk_cost
from k3_plugin.cache.tiers.notes import Notes

_DEFAULT_SHARE_OF_FREE = 0.25
_INDEX_LOG_BYTES = 512 << 10


class Origin(NamedTuple):
    """What is known of the request that some records come from."""

    owner: str | None = None  # the mark of its salt
    ends_reply: bool = False  # and not a prompt


class DiskTier:
    label = TierLabel.DISK

    def __init__(self, folder: Folder, budget: int | None) -> None:
        self.folder, self._budget = folder, budget

    def regions(self, keys: Sequence[Key]) -> Sequence[Collection[Region]]:
        with self.folder.reading() as index:
            found = index.records_of(keys)
        return [found[key] for key in keys]

    def snapshot_depths(self, chain: Chain) -> list[int]:
        with self.folder.reading() as index:
            return [depth for depth, _ in index.snapshots(chain)]

    def read(self, key: Key, region: Region, size: int) -> Record:
        return DiskBatch(self, [key]).read(key, region, size)

    def discard(self, key: Key, region: Region) -> None:
        with self.folder.writing() as index:
            if (node := index.node(key)) is not None:
                (index.release_subtree if region.kind == Kind.PAGE else index.release)(node)

    def write(self, chain: Chain, records: Sequence[tuple[Header, Record]], origin: Origin) -> int:
        """Store records in one transaction, evicting as needed. Return the bytes that were new."""
        written, refusal = 0, None
        with self.folder.writing() as index:
            policy = ConversationLru(index, min(self.budget_for(index), self._room_for(index)))
            policy.release_abandoned_pages(now := time.time())
            try:
                for (_, _, depth, region), record in records:
                    cost = disk_cost(len(record))
                    if listed := policy.admit(chain, depth, region, cost, now, origin.ends_reply):
                        self._write_file(index, listed, record)
                        written += len(record)
            except CacheError as error:  # what was evicted is gone, so that must be committed
                refusal = error
            if origin.owner:
                Notes(index).set_owner(chain[0], origin.owner)
        if refusal:
            raise refusal
        return written

    def touch(self, key: Key) -> None:
        with self.folder.writing() as index:
            if (node := index.node(key)) is not None:
                touch(index, node, time.time())

    def open(self, identity: str) -> None:
        """Repair the folder, and bring it within the budget."""
        with self.folder.writing() as index:
            index.db.execute("REPLACE INTO identities VALUES (?)", (identity,))  # now the last
            Notes(index).set_budget(self._budget or 0)
            policy = ConversationLru(index, self.budget_for(index))
            policy.release_abandoned_pages(time.time())
            policy.shrink_to(policy.budget)

    def check_room(self, size: int) -> None:
        """Raise unless evicting could make room for a prefix of this size."""
        if self.folder.path.exists() and not os.access(self.folder.path, os.W_OK):
            raise CacheError(Fault.READ_ONLY, f"{self.folder.path} cannot be written")
        try:
            with self.folder.reading() as index:
                budget, room = self.budget_for(index), self._room_for(index)
        except CacheError:  # the write that follows repairs the index, or reports it
            return
        if size > room:
            raise CacheError(Fault.DISK_FULL, f"the disk has no room for a {size:,}-byte prefix")
        if size > budget:
            raise CacheError(Fault.TOO_LARGE, f"a prefix needs {size:,} bytes; raise K3_CACHE_DISK")

    def budget_for(self, index: Index) -> int:
        """Return what the records may take."""
        if self._budget is None:
            # Never below what is held, so that a start with no budget cannot empty a larger store.
            return max(index.total_bytes, int(self._room_for(index) * _DEFAULT_SHARE_OF_FREE))
        return self._budget - min(_INDEX_LOG_BYTES, self._budget // 4)

    def _write_file(self, index: Index, listed: int, record: Record) -> None:
        try:
            with as_faults():
                self.folder.write_file(listed, record.data)
        except CacheError:
            index.remove_record(listed)
            raise

    def _room_for(self, index: Index) -> int:
        """Return the most that the disk could hold for us, whatever the budget."""
        return index.total_bytes + shutil.disk_usage(self.folder.path).free - _INDEX_LOG_BYTES


class DiskBatch:
    """Stands in for the disk tier, and asks the index only once for a batch of keys."""

    label = TierLabel.DISK

    def __init__(self, disk: DiskTier, keys: Sequence[Key]) -> None:
        self._folder, self._keys, self.discard = disk.folder, keys, disk.discard
        self._listed: dict[Key, dict[Region, int]] | None = None

    def regions(self, keys: Sequence[Key]) -> Sequence[Collection[Region]]:
        return [self._records(key) for key in keys]

    def read(self, key: Key, region: Region, size: int) -> Record:
        if (listed := self._records(key).get(region)) is None:
            raise CacheError(Fault.GONE, "a record was evicted as it was being read")
        record = np.empty(size + 1, np.uint8)  # one more, to notice a file that is too long
        return record[: self._folder.read_file(listed, record.data)]

    def _records(self, key: Key) -> dict[Region, int]:
        if self._listed is None:
            with self._folder.reading() as index:
                self._listed = index.records_of(self._keys)
        return self._listed[key]
