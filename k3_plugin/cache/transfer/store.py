"""Holds one process's tiers, and reads checked records from them."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

from k3_plugin.cache.faults import CacheError, Fault, TierLabel
from k3_plugin.cache.format.arrays import Layout
from k3_plugin.cache.format.keys import Identity, Key, page_keys
from k3_plugin.cache.format.record import Record, Sealer, record_bytes
from k3_plugin.cache.format.regions import Region, cover_of, covers
from k3_plugin.cache.metrics import Metrics
from k3_plugin.cache.settings import CacheSettings
from k3_plugin.cache.tiers import Tier
from k3_plugin.cache.tiers.disk import DiskBatch, DiskTier
from k3_plugin.cache.tiers.folder import Folder
from k3_plugin.cache.tiers.ram import RamTier
from k3_plugin.cache.tiers.remote import RemoteTier
from k3_plugin.cache.transfer.read_ahead import ReadAhead
from k3_plugin.cache.transfer.work_queue import WorkQueue
from k3_plugin.system.machine import available_bytes

# The most that a stop waits for writes. SGLang kills its schedulers after 15 s.
STOP_SECONDS = 10


class Store:
    """The tiers and their write queues. It changes nothing on disk before `repair_disk`."""

    def __init__(
        self,
        settings: CacheSettings,
        identity: Identity,
        layout: Layout,
        metrics: Metrics,
        local_ranks: int = 1,
    ) -> None:
        self.settings, self.layout, self.metrics = settings, layout, metrics
        self.weights, self.identity = identity.weights, identity.to_json(layout)
        self.sealer = Sealer(settings.secret)
        self.ram = RamTier(settings.ram_budget(available_bytes()) // local_ranks)
        self.disk = DiskTier(Folder(settings, metrics), settings.disk_bytes)
        self.remote = RemoteTier(settings, metrics) if settings.remote else None
        self.tiers: list[Tier] = [tier for tier in (self.ram, self.disk, self.remote) if tier]
        self.disk_queue = WorkQueue(TierLabel.DISK, metrics)
        self.remote_queue = WorkQueue(TierLabel.REMOTE, metrics)
        self.closed, self._repairs = threading.Event(), False

    def __str__(self) -> str:
        remote = f" and {self.remote.address}" if self.remote else ""
        return f"{self.settings.folder}{remote}, for weights {self.weights[:16]}"

    def keys(self, page_hashes: Sequence[bytes]) -> list[Key]:
        return page_keys(page_hashes, self.identity, self.settings.secret)

    def repair_disk(self) -> None:
        """Make or mend the folder in the background, now and whenever damage is reported."""
        self._repairs = True
        self.disk_queue.submit(partial(self.disk.open, self.identity))

    def tiers_for(self, batch: Sequence[tuple[Key, Region]]) -> list[Tier]:
        """Return the tiers from which to `fetch` a batch, in its order."""
        local: list[Tier] = [self.ram, DiskBatch(self.disk, [key for key, _ in batch])]
        return [*local, ReadAhead(self.remote, self.layout, batch)] if self.remote else local

    def cuts(self, key: Key, wanted: Region) -> list[Region]:
        """Cut a region where its stored records end."""
        stored: list[Region] = []
        for tier in self.tiers:
            with suppress(CacheError):  # the fetch that follows reports it
                stored = cover_of(
                    [*stored, *filter(self.layout.has, tier.regions([key])[0])], wanted
                )
            if covers(stored, wanted):
                return [region.overlap(wanted) for region in stored]
        return list(self.layout.split(wanted))

    def fetch(
        self, key: Key, wanted: Region, tiers: Sequence[Tier]
    ) -> Iterator[tuple[Tier, Region, Record]]:
        """Yield checked records that together cover `wanted`. Raise if there are not enough."""
        fetched: list[Region] = []
        failure = None
        for tier in tiers:
            try:
                listed = tier.regions([key])[0]
                for region in [wanted] if wanted in listed else listed:
                    if not covers(fetched, region.overlap(wanted)):
                        yield tier, region, self._read(tier, key, region)
                        fetched.append(region)
            except CacheError as error:
                self.report(tier, failure := error)
            if covers(fetched, wanted):
                return
        if failure is None:
            failure = CacheError(Fault.GONE, "a record is in no tier")
            self.metrics.fault(TierLabel.DISK, failure)
            self.discard(self.disk, key, wanted)  # what depends on it is of no use
        raise failure

    def discard(self, tier: Tier, key: Key, region: Region) -> None:
        queue = self.remote_queue if tier.label == TierLabel.REMOTE else self.disk_queue
        queue.submit(partial(tier.discard, key, region))

    def report(self, tier: Tier, error: CacheError) -> None:
        self.metrics.fault(tier.label, error)
        if tier.label == TierLabel.DISK and error.needs_rebuild and self._repairs:
            self.repair_disk()

    def flush(self) -> bool:
        """Wait for the writes so far, for as long as they make progress."""
        return all(q.wait(self.settings.timeout) for q in (self.disk_queue, self.remote_queue))

    def close(self, seconds: float = STOP_SECONDS) -> None:
        """Finish the writes to disk, and then upload in what is left of `seconds`."""
        if self.closed.is_set():
            return
        deadline, log = time.monotonic() + seconds, self.metrics.logger
        if queued := self.disk_queue.held_bytes:
            log.info("k3 cache: writing %d queued bytes before stopping", queued)
        if not self.disk_queue.wait(seconds, deadline):
            lost = self.disk_queue.held_bytes
            log.warning("k3 cache: stopping with %d bytes unwritten after %g s", lost, seconds)
        if not self.remote_queue.wait(seconds, deadline):
            log.warning("k3 cache: stopping during an upload, which the next start will finish")
        self.closed.set()
        self.remote_queue.drop_waiting()
        self.disk.folder.close()
        if self.remote:
            self.remote.close()

    def _read(self, tier: Tier, key: Key, region: Region) -> Record:
        started = time.perf_counter()
        try:
            if not self.layout.has(region):
                raise CacheError(Fault.CORRUPT, f"the model has no {region.name}")
            record = tier.read(key, region, record_bytes(self.layout, region))
            if tier is not self.ram:
                self.sealer.check(record, key, region)
        except CacheError as error:
            if error.fault in (Fault.GONE, Fault.CORRUPT, Fault.UNAUTHENTICATED, Fault.IO_ERROR):
                self.discard(tier, key, region)
            raise
        if tier.label != TierLabel.REMOTE:  # which counts its own batches
            self.metrics.moved(tier.label, "read", len(record), started)
        if tier is not self.ram:
            self.ram.write(key, region, record)
        return record
