"""Reads a rank's part of a prefix into the host's memory, in the background and with a deadline."""

import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from k3_plugin.cache.keys import Chain, Key
from k3_plugin.cache.metrics import CacheFault
from k3_plugin.cache.pieces import Piece, covers
from k3_plugin.cache.store import Store
from k3_plugin.cache.tensors import PageViews, RankPart, StateViews, Views, place
from k3_plugin.cache.tiers import Tier

_READERS = 4
_Task = tuple[Key, Piece, Callable[[], Views]]


class Restore:
    """Once `done` has returned True, nothing more is written, even by a read that was stalled.

    After a failure the host's memory holds a mixture, which it must recompute.
    """

    def __init__(
        self,
        store: Store,
        part: RankPart,
        chain: Chain,
        pages: range = range(0),
        page: Callable[[int], PageViews] | None = None,
        slots: StateViews | None = None,
    ) -> None:
        self.failure: str | None = None
        self._store = store
        self._tiers: list[Tier] = [store.ram, store.disk, *([store.remote] if store.remote else [])]
        self._slowest = 0
        self._tasks: deque[_Task] = deque()
        if slots is not None:
            views = Views.of_state(part, slots)
            self._tasks += [
                (chain[-1], piece, lambda: views) for piece in store.layout.split(part.state)
            ]
            with store.metrics.containing("disk"):
                store.disk_work.submit(partial(store.disk.touch, chain[-1]))
        if page is not None:

            def page_views(index: int) -> Views:
                return Views.of_page(part, page(index))

            pieces = list(store.layout.split(part.pages))
            self._tasks += [
                (chain[i], piece, partial(page_views, i)) for i in pages for piece in pieces
            ]

        self._changed = threading.Condition()
        self._reading: dict[int, tuple[float, Key, Piece]] = {}
        self._copying = 0
        self._contained(self._start)

    @property
    def tier(self) -> str:
        """The slowest that it read from."""
        return self._tiers[self._slowest].name

    def done(self) -> bool:
        """Poll this: it also enforces the deadline, which each record has for itself."""
        with self._changed:
            for started, key, piece in self._reading.values():
                if not self.failure and time.monotonic() - started > self._store.settings.timeout:
                    self._give_up(key, piece)
            return not self._copying if self.failure else not (self._tasks or self._reading)

    def wait(self) -> bool:
        """Returns whether it succeeded."""
        with self._changed:
            while not self.done():
                self._changed.wait(0.05)
        return self.failure is None

    def _give_up(self, key: Key, piece: Piece) -> None:
        self.failure, store = "timeout", self._store
        store.metrics.fault(
            "restore", CacheFault("timeout", f"{piece.name} took over K3_CACHE_TIMEOUT")
        )

        def discard_if_local() -> None:  # or every later request would wait for it too
            if covers(store.disk.pieces([key])[0], piece):
                store.disk.discard(key, piece)

        with store.metrics.containing("disk"):
            store.disk_work.submit(discard_if_local)

    def _contained(self, work: Callable[[], None]) -> None:
        failure: str | None = "internal"
        with self._store.metrics.containing("restore"):
            try:
                work()
                failure = None
            except CacheFault as fault:  # the store has counted it
                failure = fault.cause
        if failure:
            self.failure = self.failure or failure
            if self._store.remote:
                self._store.remote.doubts += 1

    def _start(self) -> None:
        for reader in range(min(_READERS, len(self._tasks))):
            threading.Thread(
                target=self._work, args=(reader,), name="k3-cache-read", daemon=True
            ).start()

    def _work(self, reader: int) -> None:
        while True:
            with self._changed:
                self._reading.pop(reader, None)
                if self.failure or not self._tasks:
                    self._changed.notify_all()
                    return
                key, wanted, views = self._tasks.popleft()
                self._reading[reader] = time.monotonic(), key, wanted
            self._contained(partial(self._restore, key, wanted, views))

    def _restore(self, key: Key, wanted: Piece, views: Callable[[], Views]) -> None:
        for tier, piece, record in self._store.fetch(key, wanted, self._tiers):
            with self._changed:
                if self.failure:
                    return
                self._copying += 1
                self._slowest = max(self._slowest, self._tiers.index(tier))
            try:
                place(self._store.layout, views(), piece, record, wanted)
            finally:
                with self._changed:
                    self._copying -= 1
