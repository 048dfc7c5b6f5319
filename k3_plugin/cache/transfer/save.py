"""Stores a rank's pages and snapshots. The caller only copies them, and a thread writes them."""

import threading
import time
from collections.abc import Callable, Mapping
from functools import partial

import torch

from k3_plugin.cache.faults import CacheError, Fault, TierLabel
from k3_plugin.cache.format.arrays import MAX_PAYLOAD_BYTES
from k3_plugin.cache.format.keys import Chain, Key
from k3_plugin.cache.format.record import NO_PARENT, Header, Record, is_finite, record_bytes
from k3_plugin.cache.format.regions import Kind, Region, covers
from k3_plugin.cache.tiers.index import disk_cost
from k3_plugin.cache.transfer.copies import PageViews, RankMemory, Views
from k3_plugin.cache.transfer.lookup import longest_prefix
from k3_plugin.cache.transfer.store import Store
from k3_plugin.cache.transfer.upload import Uploader

_MIN_QUEUE_BYTES = 1 << 30


class Saver:
    def __init__(self, store: Store, memory: RankMemory) -> None:
        self._store, self._memory, layout = store, memory, store.layout
        self._uploader = store.remote and Uploader(store, store.remote, memory)
        self._lock = threading.Lock()
        self._queued: set[tuple[Key, Kind]] = set()
        self.queue_limit = max(_MIN_QUEUE_BYTES, 2 * layout.payload_bytes(memory.state))
        self._page_cost, self._snapshot_cost = (
            sum(disk_cost(record_bytes(layout, region)) for region in layout.split(whole))
            for whole in layout.whole.values()
        )

    def save(
        self, chain: Chain, pages: PageViews | None, snapshot: Views | None, may_wait: bool
    ) -> None:
        store, chain = self._store, list(chain)
        if may_wait and self._room < self.queue_limit // 2:
            store.disk_queue.wait(store.settings.timeout)
        if pages and self._memory.writes_pages:
            with self._lock, store.metrics.catching(TierLabel.DISK):
                self._save_pages(chain, pages)
        if snapshot is not None:
            with self._lock, store.metrics.catching(TierLabel.DISK):
                self._save_snapshot(chain, snapshot)

    def _save_pages(self, chain: Chain, pages: PageViews) -> None:
        held = self._memory.pages
        missing = range(longest_prefix(chain, partial(self._is_stored, held)), len(chain))
        if not missing:
            return
        if missing.start < pages.first:
            raise CacheError(Fault.NO_PAGES, "the pages before these are not stored")
        self._check_disk(len(chain))
        room = max(0, self._room // self._store.layout.payload_bytes(held))
        self._enqueue(chain, held, {index + 1: pages.at(index) for index in missing[:room]})
        if room < len(missing):
            raise CacheError(Fault.QUEUE_FULL, "the disk is behind, so pages were dropped")

    def _save_snapshot(self, chain: Chain, snapshot: Views) -> None:
        held = self._memory.state
        if held.cells and not self._is_stored(held, chain[-1]):
            self._check_disk(len(chain))
            if self._store.layout.payload_bytes(held) > self._room:
                raise CacheError(Fault.QUEUE_FULL, "the disk is behind, so a snapshot was dropped")
            self._enqueue(chain, held, {len(chain): snapshot})
        if self._uploader:
            self._store.disk_queue.submit(partial(self._uploader.offer, chain))

    @property
    def _room(self) -> int:
        return self.queue_limit - self._store.disk_queue.held_bytes

    def _is_stored(self, wanted: Region, key: Key) -> bool:
        return (key, wanted.kind) in self._queued or self._is_on_disk(wanted, key)

    def _is_on_disk(self, wanted: Region, key: Key) -> bool:
        try:
            return covers(self._store.disk.regions([key])[0], wanted)
        except CacheError:  # the write that follows reports it, or repairs it
            return False

    def _check_disk(self, pages: int) -> None:
        """Refuse a prefix that cannot fit. It would evict all else, and then itself."""
        self._store.disk.check_room(pages * self._page_cost + self._snapshot_cost)

    def _enqueue(self, chain: Chain, held: Region, by_depth: Mapping[int, Views]) -> None:
        layout, copies = self._store.layout, {}
        try:
            for depth, views in by_depth.items():
                parent = chain[depth - 2] if depth > 1 else NO_PARENT
                for region in layout.split(held):
                    header = Header(chain[depth - 1], parent, depth, region)
                    copies[header] = self._memory.copy_out(views, region)
        except (MemoryError, torch.OutOfMemoryError):
            raise CacheError(Fault.NO_MEMORY, "there was no room to copy the cache out") from None
        marks = {(header.key, held.kind) for header in copies}

        def write() -> None:
            try:
                self._write(chain, copies)
            finally:
                self._queued -= marks

        self._queued |= marks
        size, queued = len(by_depth) * layout.payload_bytes(held), False
        try:
            queued = bool(copies) and self._store.disk_queue.submit(write, size)
        finally:
            if not queued:
                self._queued -= marks

    def _write(self, chain: Chain, copies: Mapping[Header, Callable[[], Record]]) -> None:
        store, memory = self._store, self._memory
        records = [(header, finish()) for header, finish in copies.items()]
        if not all(is_finite(record, store.layout, header.region) for header, record in records):
            raise CacheError(Fault.NOT_FINITE, "a sequence's cache holds NaN or infinity")
        # An earlier write may have failed, or been evicted, since this one was queued.
        first, first_record = records[0]
        needed = first.parent if first.region.kind == Kind.PAGE else first.key
        must_check = memory.writes_pages and needed != NO_PARENT
        if must_check and not self._is_on_disk(memory.pages, needed):
            raise CacheError(Fault.NO_PAGES, "the pages that lead here are not stored")

        for header, record in records:
            store.sealer.seal(record, header)
        # Small transactions, so that other ranks and servers get their turn at the folder.
        count = max(1, MAX_PAYLOAD_BYTES // len(first_record))
        for batch in (records[start : start + count] for start in range(0, len(records), count)):
            started = time.perf_counter()
            written = store.disk.write(chain, batch)
            store.disk_queue.note_progress()
            store.metrics.moved(TierLabel.DISK, "write", written, started)
            for header, record in batch:
                store.ram.write(header.key, header.region, record)
