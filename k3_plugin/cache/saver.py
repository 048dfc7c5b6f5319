"""Stores a rank's pages and snapshots. The caller only copies; the rest happens behind it."""

import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch

from k3_plugin.cache.index import charge
from k3_plugin.cache.keys import Chain, Key
from k3_plugin.cache.lookup import longest_prefix
from k3_plugin.cache.metrics import CacheFault
from k3_plugin.cache.pieces import MAX_PAYLOAD_BYTES, Kind, Piece, covers
from k3_plugin.cache.record import HEADER_BYTES, NO_PARENT, Header, Record, is_finite
from k3_plugin.cache.store import Store
from k3_plugin.cache.tensors import PageViews, RankPart, StateViews, Views, capture
from k3_plugin.cache.tiers.disk import Entry
from k3_plugin.cache.uploader import Uploader

_MIN_QUEUE_BYTES = 1 << 30


class _Captured(NamedTuple):
    depth: int
    piece: Piece
    finish: Callable[[], Record]


class Saver:
    """Never raises. When the queue is full it drops writes rather than wait."""

    def __init__(self, store: Store, part: RankPart) -> None:
        self._store, self._part = store, part
        self._uploader = Uploader(store, part)
        self._lock = threading.Lock()
        self._queued: set[tuple[Key, Kind]] = set()
        self.queue_limit = max(_MIN_QUEUE_BYTES, 2 * store.layout.payload_bytes(part.state))

    def save_pages(self, chain: Chain, page: Callable[[int], PageViews], first: int = 0) -> None:
        """Store a chain's pages that are not stored yet. `page(i)` has them from `first` on."""
        if self._part.writes_pages:
            with self._lock, self._store.metrics.containing("disk"):
                self._save_pages(chain, page, first)

    def save_state(self, chain: Chain, slots: StateViews) -> None:
        """Store the snapshot at the end of a chain. Save its pages first."""
        store, part = self._store, self._part
        with self._lock, store.metrics.containing("disk"):
            if part.state.cells and not self._is_stored(part.state, chain[-1]):
                self._check_disk(len(chain))
                if store.layout.payload_bytes(part.state) > self._room:
                    raise CacheFault("queue_full", "the disk is behind, so a snapshot was dropped")
                self._enqueue(chain, [(len(chain), Views.of_state(part, slots))])
            if store.remote:
                store.disk_work.submit(partial(self._uploader.offer, list(chain)))

    def wait_for_room(self) -> None:
        """For a caller that is itself behind the forward pass, and had rather wait than drop."""
        if self._room < self.queue_limit // 2:
            self._store.disk_work.wait(self._store.settings.timeout)

    def _save_pages(self, chain: Chain, page: Callable[[int], PageViews], first: int) -> None:
        part = self._part
        missing = range(longest_prefix(chain, partial(self._is_stored, part.pages)), len(chain))
        if not missing:
            return
        if missing.start < first:
            raise CacheFault("no_pages", "the pages before these are not stored")
        self._check_disk(len(chain))
        room = max(0, self._room // self._store.layout.payload_bytes(part.pages))
        self._enqueue(chain, [(i + 1, Views.of_page(part, page(i))) for i in missing[:room]])
        if room < len(missing):
            raise CacheFault("queue_full", "the disk is behind, so pages were dropped")

    @property
    def _room(self) -> int:
        return self.queue_limit - self._store.disk_work.held_bytes

    def _is_stored(self, wanted: Piece, key: Key) -> bool:
        return (key, wanted.kind) in self._queued or self._is_on_disk(wanted, key)

    def _is_on_disk(self, wanted: Piece, key: Key) -> bool:
        try:
            return covers(self._store.disk.pieces([key])[0], wanted)
        except CacheFault:  # the write that follows reports it, or repairs it
            return False

    def _check_disk(self, pages: int) -> None:
        """Before any copying. A prefix that cannot fit would evict all else, and then itself."""
        layout = self._store.layout
        page, state = (
            sum(
                charge(HEADER_BYTES + layout.payload_bytes(piece))
                for piece in layout.split(layout.whole(kind))
            )
            for kind in Kind
        )
        self._store.disk.check_room(pages * page + state)

    def _enqueue(self, chain: Chain, sources: Sequence[tuple[int, Views]]) -> None:
        layout, chain = self._store.layout, list(chain)
        try:
            captured = [
                _Captured(depth, piece, capture(layout, views, piece))
                for depth, views in sources
                for piece in layout.split(views.held)
            ]
        except (MemoryError, torch.OutOfMemoryError):
            raise CacheFault("no_memory", "there was no room to copy the cache out") from None
        marks = {(chain[depth - 1], piece.kind) for depth, piece, _ in captured}

        def write() -> None:
            try:
                self._write(chain, captured)
            finally:
                self._queued -= marks

        self._queued |= marks
        size, queued = sum(layout.payload_bytes(piece) for _, piece, _ in captured), False
        try:
            queued = bool(captured) and self._store.disk_work.submit(write, size)
        finally:
            if not queued:
                self._queued -= marks

    def _write(self, chain: Chain, captured: Sequence[_Captured]) -> None:
        store, part = self._store, self._part
        entries = [Entry(depth, piece, finish()) for depth, piece, finish in captured]
        if not all(is_finite(record, store.layout, piece) for _, piece, record in entries):
            raise CacheFault("not_finite", "a sequence's cache holds NaN or infinity")
        # An earlier write may have failed, or been evicted, since this one was queued.
        needed = entries[0].depth - (entries[0].piece.kind == Kind.PAGE)
        if part.writes_pages and needed and not self._is_on_disk(part.pages, chain[needed - 1]):
            raise CacheFault("no_pages", "the pages that lead here are not stored")

        for depth, piece, record in entries:
            parent = chain[depth - 2] if depth > 1 else NO_PARENT
            store.sealer.seal(record, Header(chain[depth - 1], parent, depth, piece))
        # Small transactions, so that other ranks and servers get their turn at the folder.
        count = max(1, MAX_PAYLOAD_BYTES // len(entries[0].record))
        for batch in (entries[start : start + count] for start in range(0, len(entries), count)):
            start = time.perf_counter()
            written = store.disk.write(chain, batch)
            store.disk_work.note_progress()
            store.metrics.moved("disk", "write", written, time.perf_counter() - start)
            for depth, piece, record in batch:
                store.ram.write(chain[depth - 1], piece, record)
