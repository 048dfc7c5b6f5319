"""What is stored comes back exactly, under any parallel layout, and only under the right key."""

import stat
import threading
from dataclasses import replace

import pytest
import torch

from k3_plugin import K3Error
from k3_plugin.cache import pieces
from k3_plugin.cache.keys import extend_page_hashes
from k3_plugin.cache.lookup import Found
from k3_plugin.cache.pieces import Kind, Layout
from k3_plugin.cache.tensors import RankPart, check_layout
from k3_plugin.model.config import K3Config
from tests import checkpoints
from tests.cache.world import IDENTITY, LAYOUT, Node, parts, prompt, true_page, true_slots

A = prompt(1, 2, 3)
LAYOUTS = [(1, 1), (2, 1), (3, 2), (6, 3)]


@pytest.mark.parametrize("writer", LAYOUTS)
@pytest.mark.parametrize("record_limit", [16 << 20, 2000])
def test_any_layout_reads_what_any_other_wrote(tmp_path, monkeypatch, writer, record_limit):
    monkeypatch.setattr(pieces, "MAX_PAYLOAD_BYTES", record_limit)
    with Node(tmp_path) as node:
        node.save(A, parts(*writer)[::-1])
    with Node(tmp_path) as node:
        assert [node.resume(A, parts(*reader)) for reader in LAYOUTS] == [3] * len(LAYOUTS)
        assert node.faults() == set()


def test_pages_are_stored_once_whatever_the_ranks(node):
    node.save(A, parts(tp=6))
    node.save(A, parts(tp=2, pp=2))
    with node.store.disk.folder.reading() as index:
        assert index.value("SELECT count(*) FROM records WHERE piece LIKE 'page%'") == 3
        assert index.value("SELECT count(*) FROM records") == 3 + 6


def test_the_deepest_snapshot_on_the_prompt_is_found(node):
    node.save(prompt(1))
    node.save(A)
    assert node.find(prompt(1, 2, 3, 4)) == Found(3, 3)
    assert node.find(prompt(1, 2, 9)) == Found(1, 2)
    assert node.find(prompt(9, 2, 3)) == Found(0, 0, "not_stored")
    node.save(prompt(5, 6), state=False)
    assert node.find(prompt(5, 6)) == Found(0, 2, "no_snapshot")


def test_ram_serves_before_the_disk_within_its_budget(tmp_path):
    with Node(tmp_path, ram_bytes=50_000) as node:
        node.save(A)
        assert (node.restore(A), node.last_tier) == (None, "ram")
        node.save(prompt(4, 5, 6))
        assert 0 < node.store.ram.size <= 50_000
        assert (node.restore(A), node.last_tier) == (None, "disk")


@pytest.mark.parametrize("absent", range(4))
def test_c3_a_prefix_that_lacks_one_rank_is_a_miss(node, absent):
    ranks = parts(tp=2, pp=2)
    node.save(A, ranks[:absent] + ranks[absent + 1 :])
    assert node.find(A).snapshot == 0
    node.save(A, ranks)
    assert node.resume(A) == 3


@pytest.mark.parametrize(
    "change",
    [
        {"weights": "cd" * 32},
        {"config": {"eps": 1e-6}},
        {"dtype": "float32"},
        {"layout": replace(LAYOUT, history_dtype="float16")},
    ],
    ids=lambda change: next(iter(change)),
)
def test_c5_another_identity_never_hits(node, tmp_path, change):
    node.save(A)
    with Node(tmp_path, replace(IDENTITY, **change)) as other:
        assert other.find(A) == Found(0, 0, "not_stored")


def test_c8_salts_do_not_share(tmp_path):
    with Node(tmp_path, ram_bytes=1 << 20) as node:
        node.save(prompt(1, 2, salt="a"))
        assert [node.resume(prompt(1, 2, salt=salt)) for salt in ("a", "b", None)] == [2, 0, 0]
        assert node.restore(prompt(1, 2, salt="b")) == "gone"


def test_an_image_changes_the_keys_from_its_page_on():
    def hashes(extras):
        extend_page_hashes(found := [], list(range(200)), extras=extras)
        return found

    text, cat, dog = hashes({}), hashes({1: b"cat"}), hashes({1: b"dog"})
    assert [len(set(page)) for page in zip(text, cat, dog, strict=True)] == [1, 3, 3]


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("where", ["page", "history", "state"])
def test_what_is_not_finite_is_never_stored(node, where, bad):
    (part,), chain = parts(), node.store.keys(A)
    pages, slots = [true_page(h, part) for h in A], true_slots(A[-1], part)
    {"page": pages[1][2], "history": slots[4][0], "state": slots[4][1]}[where].view(-1)[-1] = bad
    node.saver(part).save_pages(chain, pages.__getitem__)
    node.saver(part).save_state(chain, slots)
    node.store.flush()
    assert ("disk", "not_finite") in node.faults()
    assert node.store.disk.snapshot_depths(chain) == []


def test_the_host_may_reuse_its_memory_at_once_and_a_full_queue_drops(node):
    (part,), release = parts(), threading.Event()
    node.store.disk_work.submit(release.wait)
    slots = true_slots(A[-1], part)
    node.save(A, state=False, flush=False)
    node.saver(part).save_state(node.store.keys(A), slots)
    slots[0][1].zero_()
    node.saver(part).queue_limit = node.store.disk_work.held_bytes
    node.save(prompt(7), flush=False)
    release.set()
    node.store.flush()
    assert (node.resume(A), node.resume(prompt(7))) == (3, 0)
    assert node.faults() == {("disk", "queue_full")}


def test_files_are_private_and_hold_no_tokens(tmp_path):
    marker = 0x5EC2E7
    with Node(tmp_path / "new" / "cache") as node:
        node.save(prompt(marker, marker, salt="tenant-name"))
        for path in (tmp_path / "new").rglob("*"):
            assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600), path
            data = path.read_bytes() if path.is_file() else b""
            assert marker.to_bytes(4, "little") not in data
            assert b"tenant-name" not in data


def test_real_sizes_fit_the_servers_limits():
    k3 = Layout(24, 576, "bfloat16", 69, 96, 128, 3, "bfloat16", "float32")
    sizes = [k3.payload_bytes(piece) for piece in k3.split(k3.whole(Kind.STATE))]
    assert sum(sizes) == 449_372_160
    assert max(sizes) <= 16 << 20
    assert k3.payload_bytes(k3.whole(Kind.PAGE)) == 64 * 27_648


def test_a_rank_is_placed_by_its_global_layers():
    config = K3Config.from_dict(checkpoints.read_config())  # MLA at 3, 7 and 8
    part = RankPart.of(config, range(5, 9), rank=1, ranks=2)
    assert (part.pages.name, part.state.name) == ("page.1-3.0-1", "state.4-6.2-4")


def test_an_unknown_host_layout_is_refused():
    (part,) = parts()
    page, slots = true_page(A[0], part), true_slots(A[0], part)
    check_layout(LAYOUT, part, page, slots)
    for rows, states in [
        ([rows.to(torch.float8_e4m3fn) for rows in page], slots),
        (page, [(history.T, state) for history, state in slots]),
        (page[1:], slots),
    ]:
        with pytest.raises(K3Error, match="does not know this host's cache layout"):
            check_layout(LAYOUT, part, rows, states)
