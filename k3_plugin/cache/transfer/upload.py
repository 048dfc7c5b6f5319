"""Copies a snapshot and its pages from this machine to the remote tier."""

import time
from functools import partial

from k3_plugin.cache.format.keys import Chain, Key
from k3_plugin.cache.format.regions import Region, covers
from k3_plugin.cache.tiers.remote import RemoteTier
from k3_plugin.cache.transfer.copies import RankMemory
from k3_plugin.cache.transfer.store import Store

_BATCH = 256
_MAX_REMEMBERED = 200_000


class Uploader:
    """Uploads from the disk tier, so a slow server costs no memory and delays no disk write."""

    def __init__(self, store: Store, remote: RemoteTier, memory: RankMemory) -> None:
        self._store, self._remote, self._memory = store, remote, memory
        self._uploaded_pages: set[Key] = set()
        self._losses_seen = 0

    def offer(self, chain: Chain) -> None:
        """Queue a prefix's upload, if the disk has this rank's part of its end."""
        memory, held = self._memory, self._store.disk.regions([chain[-1]])[0]
        if covers(held, memory.state) and (not memory.writes_pages or covers(held, memory.pages)):
            self._store.remote_queue.submit(partial(self._upload, chain))

    def _upload(self, chain: Chain) -> None:
        if self._memory.writes_pages:
            self._upload_pages(chain)
        self._copy_missing(chain[-1:], self._memory.state)

    def _upload_pages(self, chain: Chain) -> None:
        remote, pages, uploaded = self._remote, self._memory.pages, self._uploaded_pages
        known = [key for key in chain if key in uploaded]
        # The server evicts as it likes. A look at the two ends notices most of that.
        lost = not all(covers(held, pages) for held in remote.regions(known[:1] + known[-1:]))
        if lost or self._losses_seen != remote.suspected_losses or len(uploaded) > _MAX_REMEMBERED:
            uploaded.clear()
            self._losses_seen = remote.suspected_losses
        unknown = [key for key in chain if key not in uploaded]
        for start in range(0, len(unknown), _BATCH):
            self._copy_missing(unknown[start : start + _BATCH], pages)
        uploaded.update(unknown)

    def _copy_missing(self, keys: Chain, wanted: Region) -> None:
        store, remote = self._store, self._remote
        for key, held in zip(keys, remote.regions(keys), strict=True):
            if not covers(held, wanted):
                for _, region, record in store.fetch(key, wanted, [store.ram, store.disk]):
                    started = time.perf_counter()
                    remote.write(key, region, record)
                    store.remote_queue.note_progress()
                    store.metrics.moved(remote.label, "write", len(record), started)
