"""A make-believe model's cache, whose right contents follow from the prompt alone."""

import hashlib
import logging
from collections import Counter
from contextlib import closing
from typing import NamedTuple

import numpy as np
import torch

from k3_plugin.cache.api import (
    Array,
    CacheSettings,
    Identity,
    Kind,
    Layout,
    PageViews,
    TieredCache,
    extend_page_hashes,
)
from k3_plugin.cache.transfer.lookup import Lookup

IDENTITY = Identity("ab" * 32, {"eps": 1e-5}, "bfloat16")


def k3_arrays(width, heads, size, history_dtype="bfloat16"):
    """The arrays of a page, and those of a snapshot."""
    return [Array("rows", "bfloat16", (64, width))], [
        Array("state", "float32", (heads, size, size), split_axis=0),
        Array("history", history_dtype, (3, 3, heads, size), split_axis=2),
    ]


def k3_sized(mla_layers=24, kda_layers=69, heads=96):
    return Layout(mla_layers + kda_layers, range(kda_layers), *k3_arrays(576, heads, 128))


LAYOUT = Layout(8, {0, 1, 4, 5, 6}, *k3_arrays(10, 6, 12))


class Rank(NamedTuple):
    layers: range
    rank: int = 0
    ranks: int = 1


def ranks_of(tp=1, pp=1):
    """Every rank of a parallel layout. Of three stages, one has no MLA layer and one no KDA."""
    edges = {1: [0, 8], 2: [0, 3, 8], 3: [0, 2, 4, 8]}[pp]
    return [Rank(range(*edges[n : n + 2]), rank, tp) for n in range(pp) for rank in range(tp)]


(WHOLE,) = ranks_of()


def prompt(*pages, salt=None):
    """The page hashes of a prompt in which each page repeats one token."""
    return extend_page_hashes([], [token for token in pages for _ in range(64)], salt)


def _true_views(page_hash, arrays, layers, rank):
    def values(array, layer):
        data = hashlib.shake_128(page_hash + f"{array.name}{layer}".encode())
        numbers = np.frombuffer(data.digest(int(np.prod(array.shape))), np.int8).astype(np.float32)
        whole = torch.from_numpy(numbers).view(array.shape).to(getattr(torch, array.dtype))
        return (
            whole
            if array.split_axis is None
            else whole.chunk(rank.ranks, array.split_axis)[rank.rank]
        )

    return {array.name: [values(array, layer) for layer in layers] for array in arrays}


def _true_draft(page_hash, kind, rank, layout):
    draft = layout.draft
    if not draft or draft.kind != kind or rank.layers.stop < layout.num_layers:
        return {}
    return _true_views(page_hash, draft.arrays, range(draft.layers), rank)


def true_page(page_hash, rank=WHOLE, layout=LAYOUT):
    layers = [layer for layer in rank.layers if layer not in layout.kda_layers]
    draft = _true_draft(page_hash, Kind.PAGE, rank, layout)
    return _true_views(page_hash, layout.page, layers, rank) | draft


def true_snapshot(page_hash, rank=WHOLE, layout=LAYOUT):
    layers = [layer for layer in rank.layers if layer in layout.kda_layers]
    draft = _true_draft(page_hash, Kind.STATE, rank, layout)
    return _true_views(page_hash, layout.snapshot, layers, rank) | draft


def nans_like(views):
    return {name: [torch.full_like(t, torch.nan) for t in layers] for name, layers in views.items()}


class Node(closing):
    """One server's cache. Its ranks share one store, so that a test can flush them all."""

    def __init__(self, folder, identity=IDENTITY, layout=LAYOUT, local_ranks=None, **settings):
        endpoints = CacheSettings.from_environment(str(folder)).s3_endpoints
        settings = CacheSettings(folder, s3_endpoints=endpoints, **{"ram_bytes": 0} | settings)
        self.cache = TieredCache.open(settings, identity, layout, logging.getLogger("test"))
        self.store, self.layout = self.cache._store, layout
        super().__init__(self.cache)
        self._counts, self._attached, self._local_ranks = Counter(), {}, local_ranks

    def __enter__(self):
        return self

    def on(self, rank=WHOLE):
        """The cache as one rank sees it."""
        if rank not in self._attached:
            samples = (true(b"", rank, self.layout) for true in (true_page, true_snapshot))
            self._attached[rank] = TieredCache(self.store, self._local_ranks)
            self._attached[rank].attach(*rank, *samples)
        return self._attached[rank]

    def save(self, hashes, ranks=(WHOLE,), state=True, flush=True, **origin):
        for rank in ranks:
            pages = PageViews(lambda index, rank=rank: true_page(hashes[index], rank, self.layout))
            snapshot = true_snapshot(hashes[-1], rank, self.layout) if state else None
            self.on(rank).save(self.cache.keys(hashes), pages, snapshot, **origin)
        assert not flush or self.store.flush()

    def find(self, hashes):
        return Lookup(self.store).find(self.cache.keys(hashes))

    def start_restore(self, hashes, rank=WHOLE):
        pages = [nans_like(true_page(h, rank, self.layout)) for h in hashes]
        snapshot = nans_like(true_snapshot(hashes[-1], rank, self.layout))
        chain = self.cache.keys(hashes)
        return self.on(rank).restore(chain, PageViews(pages.__getitem__), snapshot), pages, snapshot

    def restore(self, hashes, ranks=(WHOLE,)):
        """Returns the cause of a failure, or None. Fails the test if a restore is wrong."""
        failure = None
        for rank in ranks:
            restore, pages, snapshot = self.start_restore(hashes, rank)
            if restore.wait():
                right = [true_page(h, rank, self.layout) for h in hashes]
                right.append(true_snapshot(hashes[-1], rank, self.layout))
                torch.testing.assert_close([*pages, snapshot], right, rtol=0, atol=0)
                self.last_tier = restore.slowest_tier
            failure = failure or restore.failure
        self.store.flush()
        return failure

    def resume(self, hashes, ranks=(WHOLE,)):
        """As a host would: the pages that it restored, after any retries."""
        while depth := self.find(hashes).restorable:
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
            next(n for region, n in records.items() if region.kind == kind)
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
