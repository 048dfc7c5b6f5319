"""The records that this process wrote or read last, already verified."""

import threading
from collections import OrderedDict
from collections.abc import Collection, Sequence

from k3_plugin.cache.keys import Key
from k3_plugin.cache.metrics import CacheFault
from k3_plugin.cache.pieces import Piece
from k3_plugin.cache.record import Record


class RamTier:
    """Look-ups go to the lower tiers, which all ranks share. This only saves reading them."""

    name = "ram"

    def __init__(self, budget: int) -> None:
        self.budget, self.size = budget, 0
        self._records: OrderedDict[Key, dict[Piece, Record]] = OrderedDict()
        self._lock = threading.Lock()

    def pieces(self, keys: Sequence[Key]) -> Sequence[Collection[Piece]]:
        with self._lock:
            return [list(self._records.get(key, ())) for key in keys]

    def read(self, key: Key, piece: Piece, size: int) -> Record:
        with self._lock:
            if piece not in self._records.get(key, ()):
                raise CacheFault("gone", "a record was evicted as it was being read")
            self._records.move_to_end(key)
            return self._records[key][piece]

    def write(self, key: Key, piece: Piece, record: Record) -> None:
        if len(record) > self.budget:
            return
        with self._lock:
            held = self._records.setdefault(key, {})
            self.size += len(record) - len(held.get(piece, ()))
            held[piece] = record
            self._records.move_to_end(key)
            while self.size > self.budget:
                self.size -= sum(map(len, self._records.popitem(last=False)[1].values()))

    def discard(self, key: Key, piece: Piece) -> None:
        with self._lock:
            self.size -= len(self._records.get(key, {}).pop(piece, ()))
