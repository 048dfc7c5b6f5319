"""The tier in `K3_CACHE_DIR`."""

import os
import shutil
import time
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from k3_plugin.cache.eviction import Policy, touch
from k3_plugin.cache.index import Index, charge
from k3_plugin.cache.keys import Chain, Key
from k3_plugin.cache.metrics import CacheFault
from k3_plugin.cache.pieces import Kind, Piece
from k3_plugin.cache.record import Record
from k3_plugin.cache.tiers.folder import Folder, as_faults

_DEFAULT_SHARE_OF_FREE = 0.25
_INDEX_LOG_BYTES = 512 << 10


class Entry(NamedTuple):
    depth: int
    piece: Piece
    record: Record


class DiskTier:
    name = "disk"

    def __init__(self, folder: Folder, budget: int | None) -> None:
        self.folder, self._budget = folder, budget

    def pieces(self, keys: Sequence[Key]) -> Sequence[Collection[Piece]]:
        with self.folder.reading() as index:
            return [index.records(key).keys() for key in keys]

    def snapshot_depths(self, chain: Chain) -> list[int]:
        with self.folder.reading() as index:
            return [depth for depth, _ in index.snapshots(chain)]

    def read(self, key: Key, piece: Piece, size: int) -> Record:
        with self.folder.reading() as index:
            if (listed := index.records(key).get(piece)) is None:
                raise CacheFault("gone", "a record was evicted as it was being read")
        record = np.empty(size + 1, np.uint8)  # one more, to notice a file that is too long
        with as_faults(), self.folder.record_path(listed).open("rb") as file:
            return record[: file.readinto(record.data)]

    def discard(self, key: Key, piece: Piece) -> None:
        with self.folder.writing() as index:
            if (node := index.node(key)) is not None:
                (index.release_subtree if piece.kind == Kind.PAGE else index.release)(node)

    def write(self, chain: Chain, entries: Sequence[Entry]) -> int:
        """Returns the bytes that were new."""
        written, refusal = 0, None
        with self.folder.writing() as index:
            policy, now = (
                Policy(index, min(self._budget_for(index), self._room_for(index))),
                time.time(),
            )
            policy.release_abandoned_pages(now)
            try:
                for depth, piece, record in entries:
                    if listed := policy.admit(chain, depth, piece, charge(len(record)), now):
                        self._write_file(index, listed, record)
                        written += len(record)
            except CacheFault as fault:  # what was evicted is gone, so that must be committed
                refusal = fault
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
            index.db.execute("INSERT OR IGNORE INTO identities VALUES (?)", (identity,))
            policy = Policy(index, self._budget_for(index))
            policy.release_abandoned_pages(time.time())
            policy.shrink_to(policy.budget)

    def check_room(self, size: int) -> None:
        """Raises unless evicting could make room for a prefix of this size."""
        if self.folder.path.exists() and not os.access(self.folder.path, os.W_OK):
            raise CacheFault("read_only", f"{self.folder.path} cannot be written")
        try:
            with self.folder.reading() as index:
                budget, room = self._budget_for(index), self._room_for(index)
        except CacheFault:  # the write that follows repairs the index, or reports it
            return
        if size > room:
            raise CacheFault("disk_full", f"a prefix needs {size:,} bytes, which the disk lacks")
        if size > budget:
            raise CacheFault("too_large", f"a prefix needs {size:,} bytes; raise K3_CACHE_DISK")

    def _write_file(self, index: Index, listed: int, record: Record) -> None:
        try:
            with as_faults():
                self.folder.write_file(listed, record.data)
        except CacheFault:
            index.remove_record(listed)
            raise

    def _budget_for(self, index: Index) -> int:
        if self._budget is None:
            # Never below what is held, so that a start with no budget cannot empty a larger store.
            return max(index.total_bytes, int(self._room_for(index) * _DEFAULT_SHARE_OF_FREE))
        return self._budget - min(_INDEX_LOG_BYTES, self._budget // 4)

    def _room_for(self, index: Index) -> int:
        """A disk that is smaller than the budget is shared out by eviction too."""
        return index.total_bytes + shutil.disk_usage(self.folder.path).free - _INDEX_LOG_BYTES
