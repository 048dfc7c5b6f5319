"""Reads a rank's part of a prefix into the host's memory, in the background and with a deadline."""

import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import product

from k3_plugin.cache.faults import CacheError, Fault, TierLabel
from k3_plugin.cache.format.keys import Chain, Key
from k3_plugin.cache.format.regions import Region, covers
from k3_plugin.cache.transfer.copies import PageViews, RankMemory, Views
from k3_plugin.cache.transfer.store import Store

_READERS = 4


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
        failure: Fault | None = None,
    ) -> None:
        self.failure, self.slowest_tier = failure, TierLabel.RAM
        self._store, self._memory, split = store, memory, store.layout.split
        self._tasks: deque[tuple[Key, Region, Callable[[], Views]]] = deque()
        if snapshot is not None:
            self._tasks += [(chain[-1], region, lambda: snapshot) for region in split(memory.state)]
            with store.metrics.catching(TierLabel.DISK):
                store.disk_queue.submit(partial(store.disk.touch, chain[-1]))
        if pages is not None:
            for index, region in product(range(pages.first, len(chain)), split(memory.pages)):
                self._tasks.append((chain[index], region, partial(pages.at, index)))
        self._changed = threading.Condition()
        self._reading: dict[int, tuple[float, Key, Region]] = {}
        self._copying = 0
        self._attempt(self._start)

    def done(self) -> bool:
        """Return whether it has ended. Polling also enforces each record's deadline."""
        with self._changed:
            for started, key, region in self._reading.values():
                if not self.failure and time.monotonic() - started > self._store.settings.timeout:
                    self._time_out(key, region)
            return not self._copying if self.failure else not (self._tasks or self._reading)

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
        for _ in range(min(_READERS, len(self._tasks))):
            threading.Thread(target=self._work, name="k3-cache-read", daemon=True).start()

    def _work(self) -> None:
        reader = threading.get_ident()
        while True:
            with self._changed:
                self._reading.pop(reader, None)
                if self.failure or not self._tasks:
                    self._changed.notify_all()
                    return
                key, wanted, views = self._tasks.popleft()
                self._reading[reader] = time.monotonic(), key, wanted
            self._attempt(partial(self._restore, key, wanted, views))

    def _restore(self, key: Key, wanted: Region, views: Callable[[], Views]) -> None:
        for tier, region, record in self._store.fetch(key, wanted, self._store.tiers):
            with self._changed:
                if self.failure:
                    return
                self._copying += 1
                self.slowest_tier = TierLabel.slowest([self.slowest_tier, tier.label])
            try:
                self._memory.copy_in(views(), wanted, record, region)
            finally:
                with self._changed:
                    self._copying -= 1
