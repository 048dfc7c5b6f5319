"""Finds the longest prefix of a prompt that can be restored whole."""

import threading
import time
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from k3_plugin.cache.faults import CacheError, Fault, Miss, TierLabel
from k3_plugin.cache.format.keys import Chain, Key
from k3_plugin.cache.format.regions import Kind, Region, covers
from k3_plugin.cache.tiers import Tier
from k3_plugin.cache.transfer.store import Store

_REMOTE_BATCH = 32
_FIRST_WAIT_SECONDS = 0.005


class Match(NamedTuple):
    restorable: int = 0  # pages, up to the last complete snapshot
    stored: int = 0  # pages, whether or not a snapshot follows them
    miss: Miss | Fault | None = None  # why nothing is restorable


def longest_prefix(chain: Chain, has: Callable[[Key], bool]) -> int:
    """Count a chain's stored pages. They are stored in order, so a binary search will do."""
    if not chain or not has(chain[0]):
        return 0
    return bisect_left(chain, True, 1, key=lambda key: not has(key))


class Lookup:
    """One look-up. A tier that fails is counted, and left out of the rest of it."""

    def __init__(self, store: Store) -> None:
        self._store, self._tiers = store, store.tiers[1:]  # other ranks cannot see our RAM
        self._failure: Fault | None = None

    def find(self, chain: Chain, local_pages: int = 0) -> Match:
        """Find the last snapshot past `local_pages` that has all its layers, heads and pages."""
        stored = longest_prefix(chain, lambda key: self._has(key, Kind.PAGE))
        miss = Miss.NO_SNAPSHOT if stored > local_pages else Miss.NOT_STORED
        for depth in self._snapshot_depths(chain[:stored], local_pages):
            if self._has(chain[depth - 1], Kind.STATE):
                return Match(depth, stored)
            miss = Miss.INCOMPLETE
        return Match(0, stored, self._failure or miss)

    def _snapshot_depths(self, chain: Chain, local_pages: int) -> Iterator[int]:
        """Yield each depth at which a tier has any part of a snapshot, deepest first."""
        disk, remote, on_disk = self._store.disk, self._store.remote, set[int]()
        if chain and disk in self._tiers:
            try:
                on_disk.update(disk.snapshot_depths(chain))
            except CacheError as error:
                self._leave_out(disk, error)
        # The remote tier has no index, so ask in growing batches, from the likeliest place.
        end, count = len(chain), 1
        while remote and remote in self._tiers and end > local_pages:
            depths = range(end, max(local_pages, end - count), -1)
            listed = self._regions(remote, [chain[depth - 1] for depth in depths])
            for depth, regions in zip(depths, listed, strict=True):
                if depth in on_disk or any(region.kind == Kind.STATE for region in regions):
                    yield depth
            end, count = depths.stop, min(4 * count, _REMOTE_BATCH)
        yield from sorted((depth for depth in on_disk if local_pages < depth <= end), reverse=True)

    def _has(self, key: Key, kind: Kind) -> bool:
        held: list[Region] = []
        for tier in list(self._tiers):
            held += self._regions(tier, [key])[0]
            if covers(held, self._store.layout.whole[kind]):
                return True
        return False

    def _regions(self, tier: Tier, keys: Sequence[Key]) -> Sequence[Collection[Region]]:
        try:
            return tier.regions(keys)
        except CacheError as error:
            self._leave_out(tier, error)
            return [()] * len(keys)

    def _leave_out(self, tier: Tier, error: CacheError) -> None:
        self._store.report(tier, error)
        self._tiers.remove(tier)
        self._failure = error.fault


class PendingLookup:
    """A look-up on a thread of its own, for a caller that must not wait for a disk or a server."""

    def __init__(self, store: Store, chain: Chain, local_pages: int) -> None:
        self._store = store
        self._deadline = time.monotonic() + 2 * store.settings.timeout  # a client times out first
        self._match: Match | None = None
        self._thread = threading.Thread(target=self._find, args=(chain, local_pages), daemon=True)
        with store.metrics.catching(TierLabel.LOOKUP):
            self._thread.start()
            self._thread.join(_FIRST_WAIT_SECONDS)  # time enough for a local one to cost no step
        if self._thread.ident is None:
            self._match = Match(miss=Fault.INTERNAL)

    def poll(self) -> Match | None:
        """Return the result, or None while the look-up is still running."""
        if self._match is None and time.monotonic() > self._deadline:
            error = CacheError(Fault.TIMEOUT, "it took over K3_CACHE_TIMEOUT")
            self._store.metrics.fault(TierLabel.LOOKUP, error)
            self._match = Match(miss=Fault.TIMEOUT)
        return self._match

    def wait(self) -> Match:
        while (match := self.poll()) is None:
            self._thread.join(0.1)
        return match

    def _find(self, chain: Chain, local_pages: int) -> None:
        match = Match(miss=Fault.INTERNAL)
        with self._store.metrics.catching(TierLabel.LOOKUP):
            match = Lookup(self._store).find(chain, local_pages)
        self._match = self._match or match
