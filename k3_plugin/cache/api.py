"""The cache's front door. An adapter imports this module, and no other of the cache."""

from collections.abc import Sequence
from functools import partial
from logging import Logger
from threading import Event

from k3_plugin.cache.faults import Fault, TierLabel
from k3_plugin.cache.format import marks
from k3_plugin.cache.format.arrays import PAGE_TOKENS, Array, Draft, Layout, UnknownLayoutError
from k3_plugin.cache.format.keys import (
    Chain,
    Identity,
    Key,
    extend_page_hashes,
    following_tokens,
    hash_page,
)
from k3_plugin.cache.format.regions import Kind
from k3_plugin.cache.metrics import Export, Metrics, Sample
from k3_plugin.cache.prometheus import Exporter
from k3_plugin.cache.settings import CacheSettings
from k3_plugin.cache.tiers.disk import Origin
from k3_plugin.cache.transfer.copies import PageViews, RankMemory, Views
from k3_plugin.cache.transfer.lookup import Parts, PendingLookup
from k3_plugin.cache.transfer.restore import Restore
from k3_plugin.cache.transfer.save import Saver
from k3_plugin.cache.transfer.share import Share
from k3_plugin.cache.transfer.store import STOP_SECONDS, Store
from k3_plugin.cache.transfer.upkeep import start_upkeep

__all__ = [
    "PAGE_TOKENS",
    "STOP_SECONDS",
    "Array",
    "CacheSettings",
    "Draft",
    "Export",
    "Exporter",
    "Fault",
    "Identity",
    "Key",
    "Kind",
    "Layout",
    "PageViews",
    "Parts",
    "PendingLookup",
    "Restore",
    "Sample",
    "TierLabel",
    "TieredCache",
    "UnknownLayoutError",
    "Views",
    "extend_page_hashes",
    "following_tokens",
    "hash_page",
]  # fmt: skip


class TieredCache:
    """Saves and restores prompt prefixes for one process.

    A prefix is named by its *chain*: the key of each of its pages. A disk or server that fails
    never raises an exception here. It is counted as a `Fault`, and the request is recomputed.
    """

    def __init__(self, store: Store, local_ranks: int | None = None) -> None:
        self._local_ranks = local_ranks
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
        store.disk_queue.wait(settings.timeout)
        return cls(store, local_ranks)

    def __str__(self) -> str:
        return str(self._store)

    def attach(self, layers: range, rank: int, ranks: int, page: Views, snapshot: Views) -> None:
        """Say which layers this tensor-parallel rank holds, before it restores or saves.

        `page` and `snapshot` are samples of its memory, which must match the layout.
        """
        share = Share(self.layout, layers, rank, ranks, self._local_ranks)
        self._memory = RankMemory(self.layout, share, page, snapshot)
        self._saver, self.writes_pages = Saver(self._store, self._memory), share.writes_pages
        start_upkeep(self._store, self._saver.uploader)

    @property
    def held(self) -> Parts:
        """The attached rank's parts of a page and of a snapshot."""
        return self._memory.share.held

    def keys(self, page_hashes: Sequence[bytes]) -> list[Key]:
        """Turn a prompt's page hashes into its chain."""
        return self._store.keys(page_hashes)

    def look_up(
        self, chain: Chain, local_pages: int = 0, parts: Parts | None = None
    ) -> PendingLookup:
        """Start looking for a restorable prefix longer than the `local_pages` that the host has.

        With `parts`, only those need be there. They are what some of the ranks have `held`.
        """
        return PendingLookup(self._store, chain, local_pages, parts)

    def restore(
        self,
        chain: Chain,
        pages: PageViews | None = None,
        snapshot: Views | None = None,
        salt: str | None = None,
    ) -> Restore:
        """Start copying some of a prefix's pages, its snapshot, or both into the host's memory.

        Pages from the remote tier are written to disk on the way, under `salt` as in `save`.
        """
        if self.weights_changed.is_set():
            return Restore(self._store, self._memory, chain, failure=Fault.WEIGHTS_CHANGED)
        keep = partial(self._saver.keep_restored, chain, Origin(self._owner(salt)))
        return Restore(self._store, self._memory, chain, pages, snapshot, keep)

    def save(
        self,
        chain: Chain,
        pages: PageViews | None = None,
        snapshot: Views | None = None,
        may_wait: bool = False,
        salt: str | None = None,
        ends_reply: bool = False,
    ) -> None:
        """Copy out this rank's share of what is not stored yet, and write it in the background.

        Every rank must be given every save. A prefix's pages must come before its snapshot, or with
        it. If the disk is behind, the write is dropped, unless the caller `may_wait` because it is
        not on the forward pass. `salt` is the request's `cache_salt`: "" if it has none, and None
        if that is not known. Eviction needs to know if the snapshot `ends_reply`, and not a prompt.
        """
        if not self.weights_changed.is_set():
            self._saver.save(
                chain, pages, snapshot, may_wait, Origin(self._owner(salt), ends_reply)
            )

    def first_unsaved(self, chain: Chain) -> int:
        """Return the first page that `save` would copy on this rank, or else the chain's length."""
        return min(self._saver.unsaved(chain), default=len(chain))

    def close(self, seconds: float = STOP_SECONDS) -> None:
        """Finish the queued writes within `seconds`, and close the tiers."""
        self._store.close(seconds)

    def _owner(self, salt: str | None) -> str | None:
        return None if salt is None else marks.owner(salt, self._store.settings.secret)
