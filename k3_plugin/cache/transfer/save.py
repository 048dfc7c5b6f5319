"""Stores a rank's pages and snapshots. The caller only copies them, and a thread writes them."""

import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

import torch

from k3_plugin.cache.faults import CacheError, Fault, TierLabel
from k3_plugin.cache.format.arrays import MAX_PAYLOAD_BYTES
from k3_plugin.cache.format.keys import Chain, Key
from k3_plugin.cache.format.record import Header, Record, header_for, is_finite, record_bytes
from k3_plugin.cache.format.regions import Kind, Region, covers
from k3_plugin.cache.tiers.disk import Origin
from k3_plugin.cache.tiers.index import disk_cost
from k3_plugin.cache.transfer.copies import PageViews, RankMemory, Views
from k3_plugin.cache.transfer.store import Store
from k3_plugin.cache.transfer.upload import Uploader

_MIN_QUEUE_BYTES = 1 << 30
# Pages from the remote tier may wait in this much more. Then their restore waits, but not for long.
_MAX_RESTORED_BYTES, _RESTORE_PATIENCE_SECONDS = 512 << 20, 2.0


class Saver:
    def __init__(self, store: Store, memory: RankMemory) -> None:
        self._store, self._memory, self._share, layout = store, memory, memory.share, store.layout
        self.uploader = Uploader(store, store.remote, memory.share) if store.remote else None
        self._lock = threading.Lock()
        self._queued: set[tuple[Key, Kind]] = set()
        self._restored_bytes, self._restored_written = 0, threading.Condition()
        self.queue_limit = max(_MIN_QUEUE_BYTES, 2 * self._bytes_of(self._share.snapshot))
        self._page_cost, self._snapshot_cost = (
            sum(
                disk_cost(record_bytes(layout, cut)) for part in parts for cut in layout.split(part)
            )
            for parts in layout.parts.values()
        )

    def save(
        self,
        chain: Chain,
        pages: PageViews | None,
        snapshot: Views | None,
        may_wait: bool,
        origin: Origin,
    ) -> None:
        store, chain = self._store, list(chain)
        if may_wait and self._room < self.queue_limit // 2:
            store.disk_queue.wait(store.settings.timeout)
        if pages and self._share.writes_pages:
            with self._lock, store.metrics.catching(TierLabel.DISK):
                self._save_pages(chain, pages, origin)
        if snapshot is not None:
            with self._lock, store.metrics.catching(TierLabel.DISK):
                self._save_snapshot(chain, snapshot, origin)

    def keep_restored(
        self, chain: Chain, origin: Origin, records: list[tuple[Header, Record]]
    ) -> bool:
        """Queue our share of some restored pages that the disk lacks. Return False if it is behind.

        The next snapshot needs them on disk. To copy them out of the host again would take time
        from the model, and a long prompt would not fit in the queue.
        """
        ours = [
            (header, record)
            for header, record in records
            if any(
                header.region.overlap(r).cells for r in self._share.page_for_disk(header.depth - 1)
            )
        ]
        on_disk = self._are_on_disk([(header.key, [header.region]) for header, _ in ours])
        ours = [page for page, is_there in zip(ours, on_disk, strict=True) if not is_there]
        if not (size := sum(len(record) for _, record in ours)):
            return True

        def count(change: int) -> None:
            with self._restored_written:
                self._restored_bytes += change
                self._restored_written.notify_all()

        with self._store.metrics.catching(TierLabel.DISK):
            self._check_disk(len(chain))
            with self._restored_written:
                while self._restored_bytes > _MAX_RESTORED_BYTES:
                    if not self._restored_written.wait(_RESTORE_PATIENCE_SECONDS):
                        raise CacheError(Fault.QUEUE_FULL, "the disk is behind a remote restore")
                count(size)
            write = partial(self._write_sealed, chain, ours, origin)
            return self._submit([header for header, _ in ours], write, 0, partial(count, -size))
        return False

    def unsaved(self, chain: Chain) -> list[int]:
        """Return which of this rank's pages are neither on disk nor queued."""
        # Read before the index, so that a page which is written in between is seen in one of them.
        queued = self._queued.copy()
        return [i for i in self._not_on_disk(chain) if (chain[i], Kind.PAGE) not in queued]

    def _save_pages(self, chain: Chain, pages: PageViews, origin: Origin) -> None:
        if not (missing := self.unsaved(chain)):
            return
        if missing[0] < pages.first:
            raise CacheError(Fault.NO_PAGES, "the pages before these are not stored")
        self._check_disk(len(chain))
        room, fitting = self._room, {}
        for index in missing:
            regions = self._share.page_for_disk(index)
            if (room := room - self._bytes_of(regions)) < 0:
                break
            fitting[index + 1] = regions, pages.at(index)
        self._enqueue(chain, fitting, origin)
        if len(fitting) < len(missing):
            raise CacheError(Fault.QUEUE_FULL, "the disk is behind, so pages were dropped")

    def _save_snapshot(self, chain: Chain, snapshot: Views, origin: Origin) -> None:
        parts, key = self._share.snapshot, chain[-1]
        if (key, Kind.STATE) not in self._queued and not self._are_on_disk([(key, parts)])[0]:
            self._check_disk(len(chain))
            if self._bytes_of(parts) > self._room:
                raise CacheError(Fault.QUEUE_FULL, "the disk is behind, so a snapshot was dropped")
            self._enqueue(chain, {len(chain): (parts, snapshot)}, origin)
        if self.uploader:
            self._store.disk_queue.submit(partial(self._offer, self.uploader, chain))

    def _offer(self, uploader: Uploader, chain: Chain) -> None:
        has_snapshot = self._are_on_disk([(chain[-1], self._share.snapshot)])[0]
        if has_snapshot and not self._not_on_disk(chain):
            uploader.upload(chain)

    @property
    def _room(self) -> int:
        return self.queue_limit - self._store.disk_queue.held_bytes

    def _bytes_of(self, regions: Iterable[Region]) -> int:
        return sum(map(self._store.layout.payload_bytes, regions))

    def _not_on_disk(self, chain: Chain) -> list[int]:
        """Return which of this rank's pages the disk lacks."""
        ours = {i: regions for i in range(len(chain)) if (regions := self._share.page_for_disk(i))}
        stored = self._are_on_disk([(chain[index], regions) for index, regions in ours.items()])
        return [index for index, is_stored in zip(ours, stored, strict=True) if not is_stored]

    def _are_on_disk(self, wanted: Sequence[tuple[Key, list[Region]]]) -> list[bool]:
        try:
            listed = self._store.disk.regions([key for key, _ in wanted])
        except CacheError:  # the write that follows reports it, or repairs it
            listed = [()] * len(wanted)
        return [covers(held, *parts) for held, (_, parts) in zip(listed, wanted, strict=True)]

    def _check_disk(self, pages: int) -> None:
        """Refuse a prefix that cannot fit. It would evict all else, and then itself."""
        self._store.disk.check_room(pages * self._page_cost + self._snapshot_cost)

    def _enqueue(
        self, chain: Chain, by_depth: Mapping[int, tuple[list[Region], Views]], origin: Origin
    ) -> None:
        try:
            copies = {
                header_for(chain, depth, region): self._memory.copy_out(views, region)
                for depth, (parts, views) in by_depth.items()
                for part in parts
                for region in self._store.layout.split(part)
            }
        except (MemoryError, torch.OutOfMemoryError):
            raise CacheError(Fault.NO_MEMORY, "there was no room to copy the cache out") from None
        if copies:
            size = self._bytes_of(header.region for header in copies)
            self._submit(copies, partial(self._write, chain, copies, origin), size)

    def _submit(
        self,
        headers: Iterable[Header],
        write: Callable[[], None],
        size: int,
        afterwards: Callable[[], None] = lambda: None,
    ) -> bool:
        """Queue a write, and count its records as stored until it has run or been dropped."""
        entries = {(header.key, header.region.kind) for header in headers}

        def release() -> None:
            self._queued.difference_update(entries)
            afterwards()

        def job() -> None:
            try:
                write()
            finally:
                release()

        self._queued.update(entries)
        queued = False
        try:
            queued = self._store.disk_queue.submit(job, size)
        finally:
            if not queued:
                release()
        return queued

    def _write(
        self, chain: Chain, copies: Mapping[Header, Callable[[], Record]], origin: Origin
    ) -> None:
        store = self._store
        records = [(header, finish()) for header, finish in copies.items()]
        if not all(is_finite(record, store.layout, header.region) for header, record in records):
            raise CacheError(Fault.NOT_FINITE, "a sequence's cache holds NaN or infinity")
        # An earlier write may have failed, or been evicted, since this one was queued.
        first = records[0][0]
        if self._not_on_disk(chain[: first.depth - (first.region.kind == Kind.PAGE)]):
            raise CacheError(Fault.NO_PAGES, "the pages that lead here are not stored")

        for header, record in records:
            store.sealer.seal(record, header)
        self._write_sealed(chain, records, origin)
        for header, record in records:
            store.ram.write(header.key, header.region, record)

    def _write_sealed(
        self, chain: Chain, records: Sequence[tuple[Header, Record]], origin: Origin
    ) -> None:
        # Small transactions, so that other ranks and servers get their turn at the folder.
        store, count = self._store, max(1, MAX_PAYLOAD_BYTES // len(records[0][1]))
        for start in range(0, len(records), count):
            started = time.perf_counter()
            written = store.disk.write(chain, records[start : start + count], origin)
            store.disk_queue.note_progress()
            store.metrics.moved(TierLabel.DISK, "write", written, started)
