"""The tier in `K3_CACHE_DIR`."""

import shutil
import time
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from k3_plugin.cache.eviction import Policy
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
            policy, now = self.policy(index), time.time()
            policy.release_abandoned_pages(now)
            try:
                for depth, piece, record in entries:
                    if listed := policy.admit(chain, depth, piece, charge(len(record)), now):
                        self.folder.write_file(listed, record.data)
                        written += len(record)
            except CacheFault as fault:  # what was evicted is gone, so that must be committed
                refusal = fault
        if refusal:
            raise refusal
        return written

    def touch(self, key: Key) -> None:
        with self.folder.writing() as index:
            if (node := index.node(key)) is not None:
                self.policy(index).touch(node, time.time())

    def open(self, identity: str) -> None:
        """Repair the folder, and bring it within the budget."""
        with self.folder.writing() as index:
            index.db.execute("INSERT OR IGNORE INTO identities VALUES (?)", (identity,))
            policy = self.policy(index)
            policy.release_abandoned_pages(time.time())
            policy.shrink_to(policy.budget)

    def policy(self, index: Index) -> Policy:
        budget = self._budget
        if budget is None:
            # Never below what is held, so that a start with no budget cannot empty a larger store.
            held, free = index.total_bytes, shutil.disk_usage(self.folder.path).free
            return Policy(index, max(held, int((held + free) * _DEFAULT_SHARE_OF_FREE)))
        return Policy(index, budget - min(_INDEX_LOG_BYTES, budget // 4))

    def could_hold(self, size: int) -> bool:
        with self.folder.reading() as index:
            return size <= self.policy(index).budget
