"""Copies a snapshot and its pages from this machine to the remote tier."""

import time
from functools import partial

from k3_plugin.cache.keys import Chain, Key
from k3_plugin.cache.pieces import Piece, covers
from k3_plugin.cache.store import Store
from k3_plugin.cache.tensors import RankPart
from k3_plugin.cache.tiers.remote import RemoteTier

_BATCH = 256
_MAX_REMEMBERED = 200_000


class Uploader:
    """Its queue holds keys, not data, so a slow server costs no memory and delays no disk."""

    def __init__(self, store: Store, part: RankPart) -> None:
        self._store, self._part = store, part
        self._known_pages: set[Key] = set()
        self._doubts = 0

    def offer(self, chain: Chain) -> None:
        store, part = self._store, self._part
        needed = [part.state, *([part.pages] if part.writes_pages else [])]
        held = store.disk.pieces([chain[-1]])[0]
        if store.remote and all(covers(held, piece) for piece in needed):
            store.remote_work.submit(partial(self._upload, store.remote, chain))

    def _upload(self, remote: RemoteTier, chain: Chain) -> None:
        if self._part.writes_pages:
            self._upload_pages(remote, chain)
        self._copy_missing(remote, chain[-1:], self._part.state)

    def _upload_pages(self, remote: RemoteTier, chain: Chain) -> None:
        known = [key for key in chain if key in self._known_pages]
        # The server evicts as it likes. A look at the two ends notices most of that.
        lost = not all(
            covers(held, self._part.pages) for held in remote.pieces(known[:1] + known[-1:])
        )
        if lost or self._doubts != remote.doubts or len(self._known_pages) > _MAX_REMEMBERED:
            self._known_pages.clear()
            self._doubts = remote.doubts
        unknown = [key for key in chain if key not in self._known_pages]
        for start in range(0, len(unknown), _BATCH):
            self._copy_missing(remote, unknown[start : start + _BATCH], self._part.pages)
        self._known_pages.update(unknown)

    def _copy_missing(self, remote: RemoteTier, keys: Chain, wanted: Piece) -> None:
        store = self._store
        for key, held in zip(keys, remote.pieces(keys), strict=True):
            if not covers(held, wanted):
                for _, piece, record in store.fetch(key, wanted, [store.ram, store.disk]):
                    start = time.perf_counter()
                    remote.write(key, piece, record)
                    store.remote_work.note_progress()
                    store.metrics.moved("remote", "write", len(record), time.perf_counter() - start)
