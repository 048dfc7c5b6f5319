"""A make-believe model's cache, whose right contents follow from the prompt alone."""

import hashlib
import logging
from collections import Counter
from contextlib import closing

import numpy as np
import torch

from k3_plugin.cache.keys import Identity, extend_page_hashes
from k3_plugin.cache.lookup import Lookup
from k3_plugin.cache.metrics import Metrics
from k3_plugin.cache.pieces import Kind, Layout, Piece
from k3_plugin.cache.restore import Restore
from k3_plugin.cache.saver import Saver
from k3_plugin.cache.settings import CacheSettings
from k3_plugin.cache.store import Store
from k3_plugin.cache.tensors import RankPart

LAYOUT = Layout(
    mla_layers=3,
    row_width=10,
    page_dtype="bfloat16",
    kda_layers=5,
    heads=6,
    head_size=12,
    history_rows=3,
    history_dtype="bfloat16",
    state_dtype="float32",
)
IDENTITY = Identity("ab" * 32, {"eps": 1e-5}, "bfloat16", LAYOUT)


def parts(tp=1, pp=1):
    """Every rank of a parallel layout. With three stages, the middle one has no KDA layer."""
    mla, kda = {1: ([0, 3], [0, 5]), 2: ([0, 1, 3], [0, 3, 5]), 3: ([0, 0, 2, 3], [0, 2, 2, 5])}[pp]
    return [
        RankPart(
            Piece(Kind.PAGE, range(mla[stage], mla[stage + 1])),
            Piece(
                Kind.STATE,
                range(kda[stage], kda[stage + 1]),
                range(rank * 6 // tp, (rank + 1) * 6 // tp),
            ),
        )
        for stage in range(pp)
        for rank in range(tp)
    ]


def prompt(*pages, salt=None):
    """The page hashes of a prompt in which each page repeats one token."""
    hashes = []
    extend_page_hashes(hashes, [token for token in pages for _ in range(64)], salt)
    return hashes


def _values(seed, shape, dtype):
    data = np.frombuffer(hashlib.shake_128(seed).digest(int(np.prod(shape))), np.int8)
    return torch.from_numpy(data.reshape(shape).astype(np.float32)).to(dtype)


def true_page(page_hash, part):
    return [
        _values(page_hash + bytes([layer]), (64, 10), torch.bfloat16) for layer in part.pages.layers
    ]


def true_slots(page_hash, part):
    """In the hosts' layout: a rank's history is all its q, all its k, then all its v."""
    heads = slice(part.state.heads.start, part.state.heads.stop)
    return [
        (
            _values(page_hash + b"h%d" % layer, (3, 3, 6, 12), torch.bfloat16)[:, :, heads].flatten(
                1
            ),
            _values(page_hash + b"s%d" % layer, (6, 12, 12), torch.float32)[heads],
        )
        for layer in part.state.layers
    ]


class Node(closing):
    """One server's store, with any number of ranks."""

    def __init__(self, folder, identity=IDENTITY, **settings):
        self.store = Store(
            CacheSettings(folder, **{"ram_bytes": 0} | settings),
            identity,
            Metrics(logging.getLogger("test")),
        )
        super().__init__(self.store)
        self._counts, self._savers = Counter(), {}

    def __enter__(self):
        return self

    def saver(self, part):
        return self._savers.setdefault(part, Saver(self.store, part))

    def save(self, hashes, ranks=None, state=True, flush=True):
        chain = self.store.keys(hashes)
        for part in ranks or parts():
            self.saver(part).save_pages(
                chain, lambda index, part=part: true_page(hashes[index], part)
            )
            if state:
                self.saver(part).save_state(chain, true_slots(hashes[-1], part))
        assert not flush or self.store.flush()

    def find(self, hashes):
        return Lookup(self.store).find(self.store.keys(hashes))

    def start_restore(self, hashes, part):
        pages = [[torch.full_like(rows, torch.nan) for rows in true_page(h, part)] for h in hashes]
        slots = [
            tuple(torch.full_like(t, torch.nan) for t in slot)
            for slot in true_slots(hashes[-1], part)
        ]
        restore = Restore(
            self.store, part, self.store.keys(hashes), range(len(hashes)), pages.__getitem__, slots
        )
        return restore, pages, slots

    def restore(self, hashes, ranks=None):
        """Returns the cause of a failure, or None. Fails the test if a restore is wrong."""
        failure = None
        for part in ranks or parts():
            restore, pages, slots = self.start_restore(hashes, part)
            if restore.wait():
                exact = {"rtol": 0, "atol": 0}
                torch.testing.assert_close(pages, [true_page(h, part) for h in hashes], **exact)
                torch.testing.assert_close(slots, true_slots(hashes[-1], part), **exact)
                self.last_tier = restore.tier
            failure = failure or restore.failure
        self.store.flush()
        return failure

    def resume(self, hashes, ranks=None):
        """As a host would: the pages that it restored, after any retries."""
        while depth := self.find(hashes).snapshot:
            if self.restore(hashes[:depth], ranks) is None:
                return depth
            hashes = hashes[: depth - 1]
        return 0

    def faults(self):
        for metric, labels, value in self.store.metrics.drain():
            self._counts[metric, *labels] += value
        return {key[1:] for key in self._counts if key[0] == "faults"}

    def file(self, hashes, kind):
        with self.store.disk.folder.reading() as index:
            records = index.records(self.store.keys(hashes)[-1])
        return self.store.disk.folder.record_path(
            next(n for piece, n in records.items() if piece.kind == kind)
        )


def folder_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def assert_no_leak(node):
    """Every file is listed, the total is right, and every page leads to a tip."""
    folder = node.store.disk.folder
    with folder.reading() as index:
        listed = {number for (number,) in index.db.execute("SELECT id FROM records")}
        assert {number for number, _ in folder.record_files()} <= listed
        assert index.total_bytes == index.value("SELECT coalesce(sum(bytes), 0) FROM records")
        parents = dict(index.db.execute("SELECT id, parent FROM nodes"))
        tips = {node for (node,) in index.db.execute("SELECT node FROM tips")}
        assert parents.keys() == (set(parents.values()) - {None}) | tips
        states = {
            node
            for (node,) in index.db.execute("SELECT node FROM records WHERE piece LIKE 'state%'")
        }
        assert states <= tips
