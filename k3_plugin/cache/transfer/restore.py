"""Reads a rank's part of a prefix into the host's memory, in the background and with a deadline."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from k3_plugin.cache.faults import CacheError, Fault, TierLabel
from k3_plugin.cache.format.keys import Chain, Key
from k3_plugin.cache.format.record import Header, Record, header_for
from k3_plugin.cache.format.regions import Kind, Region, covers
from k3_plugin.cache.transfer.copies import PageViews, RankMemory, Views
from k3_plugin.cache.transfer.store import Store

# A remote tier's readers mostly wait, so it takes more of them to keep the link busy.
_READERS, _REMOTE_READERS = 4, 12
_BATCH_BYTES, _BATCH_RECORDS = 8 << 20, 8

# Takes pages that the disk may lack. It returns False if it wants no more.
Keep = Callable[[list[tuple[Header, Record]]], bool]


class _Piece(NamedTuple):
    page: int  # its index in the chain
    wanted: Region


class Restore:
    """A running restore. Once `done` returns True it writes nothing more, even if a read stalled.

    After a `failure` the host's memory is partly written, so the host must recompute it.
    """

    def __init__(
        self,
        store: Store,
        memory: RankMemory,
        chain: Chain,
        pages: PageViews | None = None,
        snapshot: Views | None = None,
        keep: Keep | None = None,
        failure: Fault | None = None,
    ) -> None:
        self.failure, self.slowest_tier = failure, TierLabel.RAM
        self._store, self._memory, self._chain = store, memory, chain
        self._pages, self._snapshot, self._keep = pages, snapshot, keep
        self._batches: deque[list[_Piece]] = deque()
        self._changed = threading.Condition()
        self._reading: dict[int, tuple[float, Key, Region]] = {}  # by thread
        self._readers = self._copying = 0
        if snapshot is not None:
            with store.metrics.catching(TierLabel.DISK):
                store.disk_queue.submit(partial(store.disk.touch, chain[-1]))
        if not failure:
            self._attempt(self._start)

    def done(self) -> bool:
        """Return whether it has ended. Polling also enforces each record's deadline."""
        with self._changed:
            for started, key, region in self._reading.values():
                if not self.failure and time.monotonic() - started > self._store.settings.timeout:
                    self._time_out(key, region)
            return not (self._copying if self.failure else self._readers)

    def wait(self) -> bool:
        """Wait until it ends, and return whether it succeeded."""
        with self._changed:
            while not self.done():
                self._changed.wait(0.05)
        return self.failure is None

    def _time_out(self, key: Key, region: Region) -> None:
        self.failure, store = Fault.TIMEOUT, self._store
        error = CacheError(Fault.TIMEOUT, f"{region.name} took over K3_CACHE_TIMEOUT")
        store.metrics.fault(TierLabel.RESTORE, error)

        def discard_if_local() -> None:  # or every later request would wait for it too
            if covers(store.disk.regions([key])[0], region):
                store.disk.discard(key, region)

        with store.metrics.catching(TierLabel.DISK):
            store.disk_queue.submit(discard_if_local)

    def _attempt(self, work: Callable[[], None]) -> None:
        """Run `work`, and turn any exception into this restore's failure."""
        failure = Fault.INTERNAL
        with self._store.metrics.catching(TierLabel.RESTORE):
            try:
                work()
                return
            except CacheError as error:  # the store has counted it
                failure = error.fault
        self.failure = self.failure or failure
        if self._store.remote:
            self._store.remote.suspected_losses += 1

    def _start(self) -> None:
        self._memory.follow_host()
        self._add_reader(self._plan_and_read)

    def _add_reader(self, work: Callable[[], None]) -> None:
        def run() -> None:
            self._attempt(work)
            with self._changed:
                self._reading.pop(threading.get_ident(), None)
                self._readers -= 1
                self._changed.notify_all()

        with self._changed:
            self._readers += 1
        threading.Thread(target=run, name="k3-cache-read", daemon=True).start()

    def _plan_and_read(self) -> None:
        size = 0
        for piece in self._pieces():
            size += (its_size := self._store.layout.payload_bytes(piece.wanted))
            if not self._batches or size > _BATCH_BYTES or len(self._batches[-1]) == _BATCH_RECORDS:
                self._batches.append([])
                size = its_size
            self._batches[-1].append(piece)
        readers = _REMOTE_READERS if self._store.remote else _READERS
        for _ in range(1, min(readers, len(self._batches))):
            self._add_reader(self._read)
        self._read()

    def _pieces(self) -> Iterator[_Piece]:
        store, chain, held = self._store, self._chain, self._memory.share.held
        for part in held[Kind.STATE] if self._snapshot is not None else ():
            self._start_clock(chain[-1], part)
            # Cut as the writers did, or a server with fewer ranks reads each record many times.
            yield from (_Piece(len(chain) - 1, cut) for cut in store.cuts(chain[-1], part))
        if self._pages is not None:
            cuts = [cut for part in held[Kind.PAGE] for cut in store.layout.split(part)]
            for index in range(self._pages.first, len(chain)):
                yield from (_Piece(index, cut) for cut in cuts)

    def _start_clock(self, key: Key, wanted: Region) -> None:
        with self._changed:
            self._reading[threading.get_ident()] = time.monotonic(), key, wanted

    def _read(self) -> None:
        while True:
            with self._changed:
                if self.failure or not self._batches:
                    return
                batch = self._batches.popleft()
            to_keep = list(self._restore(batch))
            with self._changed:
                self._reading.pop(threading.get_ident(), None)
            if to_keep and (keep := self._keep) and not keep(to_keep):
                self._keep = None

    def _restore(self, batch: list[_Piece]) -> Iterator[tuple[Header, Record]]:
        """Restore a batch, and yield the pages that did not come from the disk."""
        chain = self._chain
        tiers = self._store.tiers_for([(chain[index], wanted) for index, wanted in batch])
        for index, wanted in batch:
            self._start_clock(chain[index], wanted)
            for tier, region, record in self._store.fetch(chain[index], wanted, tiers):
                with self._changed:
                    if self.failure:
                        return
                    self._copying += 1
                    self.slowest_tier = TierLabel.slowest([self.slowest_tier, tier.label])
                try:
                    self._copy_in(index, wanted, record, region)
                finally:
                    with self._changed:
                        self._copying -= 1
                if self._store.remote and tier.label != TierLabel.DISK and region.kind == Kind.PAGE:
                    yield header_for(chain, index + 1, region), record

    def _copy_in(self, index: int, wanted: Region, record: Record, region: Region) -> None:
        if wanted.kind == Kind.STATE and self._snapshot is not None:
            self._memory.copy_in(self._snapshot, wanted, record, region)
        elif pages := self._pages:
            self._memory.copy_in(pages.at(index), wanted, record, region)
