"""How the ranks of a server share the work of storing."""

from dataclasses import replace

import pytest
import torch

from k3_plugin.cache.api import Array, Draft, PageViews, TieredCache
from k3_plugin.cache.format.regions import Kind
from k3_plugin.cache.transfer.lookup import Match
from k3_plugin.cache.transfer.share import Share
from tests.cache.world import LAYOUT, Node, prompt, ranks_of, true_page, true_snapshot

LONG = prompt(*range(13))


def copied_pages(node, rank):
    asked = []
    pages = PageViews(lambda index: asked.append(index) or true_page(LONG[index], rank))
    node.on(rank).save(node.cache.keys(LONG), pages, true_snapshot(LONG[-1], rank))
    return asked


def test_ranks_take_turns_at_pages(node):
    copied = [copied_pages(node, rank) for rank in ranks_of(tp=3)]
    assert copied == [[0, 3, 6, 9, 12], [1, 4, 7, 10], [2, 5, 8, 11]]
    assert node.store.flush()
    assert node.resume(LONG) == 13


def test_each_machine_keeps_every_page_and_its_own_heads(tmp_path):
    ranks = ranks_of(tp=6)
    for name, here in {"first": ranks[:3], "second": ranks[3:]}.items():
        with Node(tmp_path / name, local_ranks=3) as node:
            node.save(LONG, here)
            assert node.find(LONG) == Match(0, 13, "incomplete")
            found = node.cache.look_up(node.cache.keys(LONG), parts=node.on(here[1]).held).wait()
            assert (found, node.restore(LONG, here)) == (Match(13, 13), None)


@pytest.mark.parametrize("kind", Kind, ids=lambda kind: kind.name)
def test_each_machine_keeps_a_draft_that_every_rank_copies(kind):
    layout = replace(LAYOUT, draft=Draft(kind, 2, [Array("rows", "float32", (64, 3))]))
    shares = [Share(layout, *rank, local_ranks=3) for rank in ranks_of(tp=6)]
    stored = [share.held[kind][-1] in share.page_for_disk(0) + share.snapshot for share in shares]
    assert stored == [True, False, False] * 2


@pytest.mark.parametrize("gap", [0, 4, 11, 12])
def test_a_page_that_one_rank_lost_is_never_promised_and_is_filled_later(node, gap):
    node.save(LONG[:3], ranks_of(tp=2))
    hashes = LONG if gap else prompt(*range(1, 14))

    def page(index):
        views = true_page(hashes[index])
        return {"rows": [rows * torch.nan for rows in views["rows"]]} if index == gap else views

    for rank in ranks_of(tp=2):
        snapshot = true_snapshot(hashes[-1], rank)
        node.on(rank).save(node.cache.keys(hashes), PageViews(page), snapshot)
    assert node.store.flush()
    assert node.find(hashes).restorable == (3 if gap else 0)
    node.save(hashes, ranks_of(tp=3))
    assert node.find(hashes).restorable == node.resume(hashes) == 13


def test_fewer_ranks_read_each_record_of_a_snapshot_once(node, monkeypatch):
    node.save(LONG[:1], ranks_of(tp=6))
    monkeypatch.setattr("k3_plugin.cache.format.arrays.MAX_PAYLOAD_BYTES", 5000)  # one layer
    node.store.metrics.drain()
    assert node.restore(LONG[:1]) is None
    reads = [name for name, labels, _ in node.store.metrics.drain() if labels == ("disk", "read")]
    assert reads.count("bytes") == 1 + 6


@pytest.mark.parametrize("kind", Kind, ids=lambda kind: kind.name)
def test_a_drafts_heads_are_needed_and_cross_layouts(tmp_path, kind):
    keys = torch.arange(4 * 2 * 64 * 2 * 3.0).view(4, 2, 64, 2, 3)  # by page, layer, token and head
    layout = replace(LAYOUT, draft=Draft(kind, 2, [Array("keys", "float32", (64, 2, 3), 1)]))

    def attached(node, rank, pool):
        first = rank.rank * 2 // rank.ranks
        heads = slice(first, first + max(1, 2 // rank.ranks))

        def views(of, true, index):
            draft = {"keys": pool[index, :, :, heads].unbind(0)} if of == kind else {}
            return true(LONG[index], rank) | draft

        pages = PageViews(lambda index: views(Kind.PAGE, true_page, index))
        cache, snapshot = TieredCache(node.store), views(Kind.STATE, true_snapshot, 3)
        cache.attach(*rank, pages.at(0), snapshot)
        return cache, (node.cache.keys(LONG[:4]), pages, snapshot)

    with Node(tmp_path, layout=layout) as node:
        for rank in ranks_of(tp=6):
            assert node.find(LONG).restorable == 0
            cache, prefix = attached(node, rank, keys)
            cache.save(*prefix)
            assert node.store.flush()
        assert node.find(LONG) == Match(4, 4)
        cache, prefix = attached(node, *ranks_of(), restored := torch.zeros_like(keys))
        assert cache.restore(*prefix).wait()
    first = 0 if kind == Kind.PAGE else 3
    assert torch.equal(restored[first:], keys[first:])
