"""Finds the longest prefix of a prompt that can be restored whole.

A remote call takes far longer than the work in it, so each step asks about a batch of keys.
"""

import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from k3_plugin.cache.faults import CacheError, Fault, Miss, TierLabel
from k3_plugin.cache.format import marks
from k3_plugin.cache.format.keys import Chain, Key
from k3_plugin.cache.format.regions import Kind, Region, covers, regions_named
from k3_plugin.cache.transfer.store import Store

_PROBES_A_ROUND, _MAX_BATCH = 8, 512
_FIRST_WAIT_SECONDS = 0.005
# How long a prompt that is mostly on disk waits for the remote tier to offer more.
_REMOTE_PATIENCE_SECONDS = 1.0

# The regions that make a page, and those that make a snapshot.
Parts = Mapping[Kind, Sequence[Region]]


class Match(NamedTuple):
    restorable: int = 0  # pages, up to the last complete snapshot
    stored: int = 0  # pages, whether or not a snapshot follows them
    miss: Miss | Fault | None = None  # why nothing is restorable


class Lookup:
    """One look-up. A tier that fails is counted, and left out of the rest of it.

    It skips the RAM tier, which other ranks cannot see.
    """

    def __init__(self, store: Store, parts: Parts | None = None) -> None:
        self._store, self._parts = store, parts or store.layout.parts
        self._asks_disk, self._asks_remote = True, False
        self._remote_names: dict[Key, Sequence[str]] = {}
        self._failure: Fault | None = None
        self._saw_part = False
        self.on_disk: Match | None = None  # known before the remote tier is asked

    def find(self, chain: Chain, local_pages: int = 0) -> Match:
        """Find the last snapshot past `local_pages` that has all its layers, heads and pages."""
        stored = self._count_pages(chain, 0)
        depth = self._deepest(chain, self._disk_depths(chain[:stored], local_pages))
        self.on_disk = self._match(depth, stored, local_pages)
        if not self._store.remote or depth == len(chain):
            return self.on_disk

        self._asks_remote, floor = True, max(depth, local_pages)
        chain = chain[: self._count_pages(chain, stored)]
        if floor < len(chain):  # the end is the likeliest place
            depth = (
                self._deepest(chain, [len(chain)])
                or self._deepest(chain, self._likely_depths(chain, floor))
                or depth
            )
        return self._match(depth, len(chain), local_pages)

    def _match(self, depth: int, stored: int, local_pages: int) -> Match:
        if depth:
            return Match(depth, stored)
        miss = Miss.NO_SNAPSHOT if stored > local_pages else Miss.NOT_STORED
        return Match(0, stored, self._failure or (Miss.INCOMPLETE if self._saw_part else miss))

    def _count_pages(self, chain: Chain, known: int) -> int:
        """Count a chain's stored pages, if the first `known` are.

        Ranks may leave gaps as they write, but none before a complete snapshot. So a search that
        closes in on an end never stops short of one.
        """
        if known == len(chain):
            return known
        has_next, has_last = self._complete([chain[known], chain[-1]], Kind.PAGE)
        if not has_next:
            return known
        low, high = len(chain) if has_last else known + 1, len(chain) - 1
        while low < high:
            depths = range(high, low, (low - high) // _PROBES_A_ROUND)
            found = self._complete([chain[depth - 1] for depth in depths], Kind.PAGE)
            low = next((depth for depth, has in zip(depths, found, strict=True) if has), low)
            high = min((depth - 1 for depth in depths if depth > low), default=low)
        return low

    def _deepest(self, chain: Chain, depths: Sequence[int]) -> int:
        """Return the first of `depths` that has a complete snapshot, or 0."""
        start, count = 0, _PROBES_A_ROUND
        while batch := depths[start : start + count]:
            found = self._complete([chain[depth - 1] for depth in batch], Kind.STATE)
            if any(found):
                return batch[found.index(True)]
            start, count = start + count, min(4 * count, _MAX_BATCH)
        return 0

    def _disk_depths(self, chain: Chain, floor: int) -> list[int]:
        """Return each depth past `floor` where the disk has part of a snapshot, deepest first."""
        if not self._parts[Kind.STATE]:  # a stage with no KDA layer can resume after any page
            return list(range(len(chain), floor, -1))
        if self._asks_disk and len(chain) > floor:
            try:
                return [floor + depth for depth in self._store.disk.snapshot_depths(chain[floor:])]
            except CacheError as error:
                self._leave_out_disk(error)
        return []

    def _likely_depths(self, chain: Chain, floor: int) -> list[int]:
        """Return each depth past `floor` at which a tier may have a snapshot, deepest first."""
        depths = {*self._disk_depths(chain, floor), *self._hinted_depths(chain, floor)}
        return sorted((depth for depth in depths if floor < depth <= len(chain)), reverse=True)

    def _hinted_depths(self, chain: Chain, floor: int) -> Iterator[int]:
        anchors = range(marks.anchor_of(floor + 1), len(chain), marks.SPAN_PAGES)
        for anchor, names in zip(anchors, self._names([chain[i] for i in anchors]), strict=True):
            if regions_named(names) and marks.HINTED not in names:  # so it may be anywhere
                yield from range(anchor + 1, anchor + 1 + marks.SPAN_PAGES)
            yield from marks.hinted_depths(names)

    def _complete(self, keys: Sequence[Key], kind: Kind) -> list[bool]:
        """Return whether the tiers together hold each key's page or snapshot."""
        parts, held = self._parts[kind], {key: list[Region]() for key in keys}
        if self._asks_disk:
            try:
                held = dict(zip(keys, map(list, self._store.disk.regions(keys)), strict=True))
            except CacheError as error:
                self._leave_out_disk(error)
        lacking = [key for key in held if not covers(held[key], *parts)]
        for key, names in zip(lacking, self._names(lacking), strict=True):
            held[key] += regions_named(names)
        if kind == Kind.STATE:
            self._saw_part |= any(at.kind == kind for regions in held.values() for at in regions)
        return [covers(held[key], *parts) for key in keys]

    def _names(self, keys: Sequence[Key]) -> list[Sequence[str]]:
        """Return what the remote tier has under each key. No key is asked about twice."""
        remote, new = self._store.remote, [key for key in keys if key not in self._remote_names]
        if remote and self._asks_remote:
            try:
                self._remote_names.update(zip(new, remote.names(new), strict=True))
            except CacheError as error:
                self._store.report(remote, error)
                self._asks_remote, self._failure = False, error.fault
        return [self._remote_names.get(key, ()) for key in keys]

    def _leave_out_disk(self, error: CacheError) -> None:
        self._store.report(self._store.disk, error)
        self._asks_disk, self._failure = False, error.fault


class PendingLookup:
    """A look-up on a thread of its own, for a caller that must not wait for a disk or a server."""

    def __init__(
        self, store: Store, chain: Chain, local_pages: int, parts: Parts | None = None
    ) -> None:
        self._store, self._lookup, self._pages = store, Lookup(store, parts), len(chain)
        self._started = time.monotonic()
        self._match: Match | None = None
        self._thread = threading.Thread(target=self._find, args=(chain, local_pages), daemon=True)
        with store.metrics.catching(TierLabel.LOOKUP):
            self._thread.start()
            self._thread.join(_FIRST_WAIT_SECONDS)  # time enough for a local one to cost no step
        if self._thread.ident is None:
            self._match = Match(miss=Fault.INTERNAL)

    def poll(self) -> Match | None:
        """Return the result, or None while the look-up is still running."""
        on_disk = self._lookup.on_disk or Match()
        patience = 2 * self._store.settings.timeout  # a client times out first
        if self._store.remote and 2 * on_disk.restorable >= self._pages > on_disk.restorable:
            patience = min(patience, _REMOTE_PATIENCE_SECONDS)
        if self._match is None and time.monotonic() - self._started > patience:
            error = CacheError(Fault.TIMEOUT, f"a tier gave no answer within {patience:g} s")
            self._store.metrics.fault(TierLabel.LOOKUP, error)
            self._match = on_disk if on_disk.restorable else Match(miss=Fault.TIMEOUT)
        return self._match

    def wait(self) -> Match:
        while (match := self.poll()) is None:
            self._thread.join(0.1)
        return match

    def _find(self, chain: Chain, local_pages: int) -> None:
        match = Match(miss=Fault.INTERNAL)
        with self._store.metrics.catching(TierLabel.LOOKUP):
            match = self._lookup.find(chain, local_pages)
        self._match = self._match or match
