"""Finds the longest prefix of a prompt that can be restored whole."""

import threading
import time
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from k3_plugin.cache.keys import Chain, Key
from k3_plugin.cache.metrics import CacheFault
from k3_plugin.cache.pieces import Kind, Piece, covers
from k3_plugin.cache.store import Store
from k3_plugin.cache.tiers import Tier

_REMOTE_BATCH = 32
_FIRST_WAIT_SECONDS = 0.005


class Found(NamedTuple):
    """In pages. `miss` is the cause where `snapshot` is 0."""

    snapshot: int = 0
    pages: int = 0
    miss: str = ""


def longest_prefix(chain: Chain, has: Callable[[Key], bool]) -> int:
    """Pages are stored from the first on, so a binary search finds where they end."""
    if not chain or not has(chain[0]):
        return 0
    return bisect_left(chain, True, 1, key=lambda key: not has(key))


class Lookup:
    """One look-up. A tier that fails is counted, and left out of the rest of it."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._tiers: list[Tier] = [store.disk, *([store.remote] if store.remote else [])]
        self._failure = ""

    def find(self, chain: Chain, beyond: int = 0) -> Found:
        """The deepest snapshot past `beyond` pages that has all its layers, heads and pages."""
        page, state = (self._store.layout.whole(kind) for kind in Kind)
        pages = longest_prefix(chain, lambda key: self._has(key, page))
        partial = False
        for depth in self._candidates(chain[:pages], beyond):
            if self._has(chain[depth - 1], state):
                return Found(depth, pages)
            partial = True
        cause = "incomplete" if partial else "no_snapshot" if pages > beyond else "not_stored"
        return Found(0, pages, self._failure or cause)

    def _candidates(self, chain: Chain, beyond: int) -> Iterator[int]:
        local: set[int] = set()
        if chain and self._store.disk in self._tiers:
            try:
                local = set(self._store.disk.snapshot_depths(chain))
            except CacheFault as fault:
                self._fail(self._store.disk, fault)
        remote = self._store.remote
        # The remote tier has no index, so ask in growing batches, from the likeliest place.
        end, count = len(chain), 1
        while remote in self._tiers and remote and end > beyond:
            depths = range(end, max(beyond, end - count), -1)
            for depth, pieces in zip(
                depths, self._pieces(remote, [chain[n - 1] for n in depths]), strict=True
            ):
                if depth in local or any(piece.kind == Kind.STATE for piece in pieces):
                    yield depth
            end, count = depths.stop, min(4 * count, _REMOTE_BATCH)
        yield from sorted((depth for depth in local if beyond < depth <= end), reverse=True)

    def _has(self, key: Key, wanted: Piece) -> bool:
        held: list[Piece] = []
        for tier in list(self._tiers):
            held += self._pieces(tier, [key])[0]
            if covers(held, wanted):
                return True
        return False

    def _pieces(self, tier: Tier, keys: Sequence[Key]) -> Sequence[Collection[Piece]]:
        try:
            return tier.pieces(keys)
        except CacheFault as fault:
            self._fail(tier, fault)
            return [()] * len(keys)

    def _fail(self, tier: Tier, fault: CacheFault) -> None:
        self._store.report(tier, fault)
        self._tiers.remove(tier)
        self._failure = fault.cause


class PendingLookup:
    """A look-up on a thread of its own, for a caller that must not wait for a disk or a server."""

    def __init__(self, store: Store, chain: Chain, beyond: int = 0) -> None:
        self._store = store
        self._deadline = time.monotonic() + 2 * store.settings.timeout  # a client times out first
        self._found: Found | None = None
        self._thread = threading.Thread(target=self._find, args=(chain, beyond), daemon=True)
        with store.metrics.containing("lookup"):
            self._thread.start()
            self._thread.join(_FIRST_WAIT_SECONDS)  # time enough for a local one to cost no step
        if self._thread.ident is None:
            self._found = Found(miss="internal")

    def poll(self) -> Found | None:
        if self._found is None and time.monotonic() > self._deadline:
            self._store.metrics.fault(
                "lookup", CacheFault("timeout", "it took over K3_CACHE_TIMEOUT")
            )
            self._found = Found(miss="timeout")
        return self._found

    def wait(self) -> Found:
        while (found := self.poll()) is None:
            self._thread.join(0.1)
        return found

    def _find(self, chain: Chain, beyond: int) -> None:
        found = Found(miss="internal")
        with self._store.metrics.containing("lookup"):
            found = Lookup(self._store).find(chain, beyond)
        self._found = self._found or found
