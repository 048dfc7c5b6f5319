"""The cache's front door. An adapter imports this module, and no other of the cache."""

from collections.abc import Sequence
from logging import Logger
from threading import Event

from k3_plugin.cache.faults import Fault, TierLabel
from k3_plugin.cache.format.arrays import PAGE_TOKENS, Array, Draft, Layout, UnknownLayoutError
from k3_plugin.cache.format.keys import Chain, Identity, Key, extend_page_hashes, hash_page
from k3_plugin.cache.format.regions import Kind
from k3_plugin.cache.metrics import Export, Metrics
from k3_plugin.cache.prometheus import Exporter
from k3_plugin.cache.settings import CacheSettings
from k3_plugin.cache.transfer.copies import PageViews, RankMemory, Views
from k3_plugin.cache.transfer.lookup import PendingLookup
from k3_plugin.cache.transfer.restore import Restore
from k3_plugin.cache.transfer.save import Saver
from k3_plugin.cache.transfer.store import Store

__all__ = [
    "PAGE_TOKENS", "Array", "CacheSettings", "Draft", "Exporter", "Fault", "Identity", "Key",
    "Kind", "Layout", "PageViews", "PendingLookup", "Restore", "TierLabel", "TieredCache",
    "UnknownLayoutError", "Views", "extend_page_hashes", "hash_page",
]  # fmt: skip


class TieredCache:
    """Saves and restores prompt prefixes for one process.

    A prefix is named by its *chain*: the key of each of its pages. A disk or server that fails
    never raises an exception here. It is counted as a `Fault`, and the request is recomputed.
    """

    def __init__(self, store: Store) -> None:
        self._store, self.layout, self.metrics = store, store.layout, store.metrics
        # Setting this stops all saves and restores, as the keys then name other weights.
        self.weights_changed = Event()

    @classmethod
    def open(
        cls,
        settings: CacheSettings,
        identity: Identity,
        layout: Layout,
        logger: Logger,
        export: Export | None = None,
        local_ranks: int = 1,
    ) -> "TieredCache":
        """Open the tiers. The `local_ranks` on this machine share the RAM budget equally."""
        store = Store(settings, identity, layout, Metrics(logger, export), local_ranks)
        store.repair_disk()
        store.flush()
        return cls(store)

    def __str__(self) -> str:
        return str(self._store)

    def attach(self, layers: range, rank: int, ranks: int, page: Views, snapshot: Views) -> None:
        """Say which layers this tensor-parallel rank holds, before it restores or saves.

        `page` and `snapshot` are samples of its memory, which must match the layout.
        """
        self._memory = RankMemory(self._store.layout, layers, rank, ranks, page, snapshot)
        self._saver, self.writes_pages = Saver(self._store, self._memory), self._memory.writes_pages

    def keys(self, page_hashes: Sequence[bytes]) -> list[Key]:
        """Turn a prompt's page hashes into its chain."""
        return self._store.keys(page_hashes)

    def look_up(self, chain: Chain, local_pages: int = 0) -> PendingLookup:
        """Start looking for a restorable prefix longer than the `local_pages` that the host has."""
        return PendingLookup(self._store, chain, local_pages)

    def restore(
        self, chain: Chain, pages: PageViews | None = None, snapshot: Views | None = None
    ) -> Restore:
        """Start copying some of a prefix's pages, its snapshot, or both into the host's memory."""
        if self.weights_changed.is_set():
            return Restore(self._store, self._memory, chain, failure=Fault.WEIGHTS_CHANGED)
        return Restore(self._store, self._memory, chain, pages, snapshot)

    def save(
        self,
        chain: Chain,
        pages: PageViews | None = None,
        snapshot: Views | None = None,
        may_wait: bool = False,
    ) -> None:
        """Copy out what is not stored yet, and write it in the background.

        A prefix's pages must come before its snapshot, or with it. If the disk is behind, the write
        is dropped, unless the caller `may_wait` because it is not on the forward pass.
        """
        if not self.weights_changed.is_set():
            self._saver.save(chain, pages, snapshot, may_wait)

    def close(self) -> None:
        """Finish the queued writes, for as long as they make progress, and close the tiers."""
        self._store.close()
