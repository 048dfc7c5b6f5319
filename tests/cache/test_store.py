"""What is stored comes back exactly, under any parallel layout, and only under the right key."""

import stat
import threading
from dataclasses import replace

import pytest
import torch

from k3_plugin import K3Error
from k3_plugin.cache.api import Array, PageViews, extend_page_hashes
from k3_plugin.cache.format import arrays
from k3_plugin.cache.format.regions import Kind
from k3_plugin.cache.transfer.lookup import Match
from k3_plugin.serving.cache_identity import describe_checkpoint
from tests.cache.world import (
    IDENTITY,
    LAYOUT,
    WHOLE,
    Node,
    k3_arrays,
    k3_sized,
    prompt,
    ranks_of,
    true_page,
    true_snapshot,
)
from tests.checkpoints import TINY

A = prompt(1, 2, 3)
LAYOUTS = [(1, 1), (2, 1), (3, 2), (6, 3)]
INDEX_KEYS = Array("index keys", torch.float8_e4m3fn, (64, 4))


@pytest.mark.parametrize("writer", LAYOUTS)
@pytest.mark.parametrize("record_limit", [16 << 20, 2000])
def test_any_layout_reads_what_any_other_wrote(tmp_path, monkeypatch, writer, record_limit):
    monkeypatch.setattr(arrays, "MAX_PAYLOAD_BYTES", record_limit)
    with Node(tmp_path) as node:
        node.save(A, ranks_of(*writer)[::-1])
    with Node(tmp_path) as node:
        assert [node.resume(A, ranks_of(*reader)) for reader in LAYOUTS] == [3] * len(LAYOUTS)
        assert node.faults() == set()


def test_fp8_pages_with_scales_and_index_keys_are_only_another_description(tmp_path):
    rows, scales = Array("rows", torch.float8_e4m3fn, (64, 10)), Array("scales", "float32", (64,))
    layout = replace(LAYOUT, page=[rows, scales, INDEX_KEYS])
    with Node(tmp_path, layout=layout) as node:
        node.save(A, ranks_of(tp=2, pp=2))
        assert node.resume(A, ranks_of(tp=3, pp=3)) == 3
        assert node.file(A, Kind.PAGE).stat().st_size == 160 + 64 * (10 + 4 + 4)  # of one layer
        assert node.faults() == set()

        page = true_page(b"", layout=layout)
        page["index keys"][2][5, 1] = torch.nan
        node.on().save(node.cache.keys(prompt(7)), PageViews(lambda _: page))
        node.store.flush()
        assert node.faults() == {("disk", "not_finite")}


def test_nothing_is_saved_or_restored_once_the_weights_have_changed(node):
    node.save(A)
    node.on().weights_changed.set()
    node.save(prompt(7))
    restore, pages, _ = node.start_restore(A)
    assert (restore.wait(), restore.failure) == (False, "weights_changed")
    assert pages[0]["rows"][0].isnan().all()
    assert node.find(prompt(7)) == Match(0, 0, "not_stored")


def test_pages_are_stored_once_whatever_the_ranks(node):
    node.save(A, ranks_of(tp=6))
    node.save(A, ranks_of(tp=2, pp=2))
    with node.store.disk.folder.reading() as index:
        assert index.value("SELECT count(*) FROM records WHERE piece LIKE 'page%'") == 3
        assert index.value("SELECT count(*) FROM records") == 3 + 6


def test_the_deepest_snapshot_on_the_prompt_is_found(node):
    node.save(prompt(1))
    node.save(A)
    assert node.find(prompt(1, 2, 3, 4)) == Match(3, 3)
    assert node.find(prompt(1, 2, 9)) == Match(1, 2)
    assert node.find(prompt(9, 2, 3)) == Match(0, 0, "not_stored")
    node.save(prompt(5, 6), state=False)
    assert node.find(prompt(5, 6)) == Match(0, 2, "no_snapshot")


def test_ram_serves_before_the_disk_within_its_budget(tmp_path):
    with Node(tmp_path, ram_bytes=50_000) as node:
        node.save(A)
        assert (node.restore(A), node.last_tier) == (None, "ram")
        node.save(prompt(4, 5, 6))
        assert 0 < node.store.ram.size <= 50_000
        assert (node.restore(A), node.last_tier) == (None, "disk")


@pytest.mark.parametrize("absent", range(4))
def test_c3_a_prefix_that_lacks_one_rank_is_a_miss(node, absent):
    ranks = ranks_of(tp=2, pp=2)
    node.save(A, ranks[:absent] + ranks[absent + 1 :])
    assert node.find(A).restorable == 0
    node.save(A, ranks)
    assert node.resume(A) == 3


@pytest.mark.parametrize(
    "change",
    [
        {"identity": IDENTITY._replace(weights="cd" * 32)},
        {"identity": IDENTITY._replace(config={"eps": 1e-6})},
        {"identity": IDENTITY._replace(dtype="float32")},
        {"layout": replace(LAYOUT, snapshot=k3_arrays(10, 6, 12, "float16")[1])},
        {"layout": replace(LAYOUT, page=[*LAYOUT.page, INDEX_KEYS])},
    ],
    ids=["weights", "config", "dtype", "history dtype", "one more array"],
)
def test_c5_another_identity_never_hits(node, tmp_path, change):
    node.save(A)
    with Node(tmp_path, **change) as other:
        assert other.find(A) == Match(0, 0, "not_stored")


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
@pytest.mark.parametrize("where", ["rows", "history", "state"])
def test_what_is_not_finite_is_never_stored(node, where, bad):
    chain, pages, snapshot = node.cache.keys(A), [true_page(h) for h in A], true_snapshot(A[-1])
    (pages[1] | snapshot)[where][-1].view(-1)[-1] = bad
    node.on().save(chain, PageViews(pages.__getitem__), snapshot)
    node.store.flush()
    assert ("disk", "not_finite") in node.faults()
    assert node.store.disk.snapshot_depths(chain) == []


def test_the_host_may_reuse_its_memory_at_once_and_a_full_queue_drops(node):
    release, snapshot = threading.Event(), true_snapshot(A[-1])
    node.store.disk_queue.submit(release.wait)
    node.save(A, state=False, flush=False)
    node.on().save(node.cache.keys(A), snapshot=snapshot)
    snapshot["state"][0].zero_()
    node.on()._saver.queue_limit = node.store.disk_queue.held_bytes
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
    k3 = k3_sized()
    sizes = [k3.payload_bytes(region) for region in k3.split(k3.whole[Kind.STATE])]
    assert sum(sizes) == 449_372_160
    assert max(sizes) <= 16 << 20
    assert k3.payload_bytes(k3.whole[Kind.PAGE]) == 64 * 27_648


def test_a_rank_is_placed_by_its_global_layers(tmp_path):
    _, layout = describe_checkpoint(TINY, tmp_path, "float32")  # MLA at 3, 7 and 8
    regions = layout.regions_of(range(5, 9), rank=1, ranks=2).values()
    assert [region.name for region in regions] == ["page.1-3.0-1", "state.4-6.2-4"]


def test_an_unknown_host_layout_is_refused(node):
    page, snapshot = true_page(A[0]), true_snapshot(A[0])
    node.cache.attach(*WHOLE, page, snapshot)
    for samples in [
        ({"rows": [rows.to(torch.float8_e4m3fn) for rows in page["rows"]]}, snapshot),
        (page, snapshot | {"history": [history.mT for history in snapshot["history"]]}),
        ({"rows": page["rows"][1:]}, snapshot),
        (page, {"state": snapshot["state"]}),
    ]:
        with pytest.raises(K3Error, match="does not know this host's cache layout"):
            node.cache.attach(*WHOLE, *samples)
    with pytest.raises(K3Error, match="its rows array is in float64"):
        Array("rows", torch.float64, (64, 10))
    with pytest.raises(K3Error, match="ranks must copy a page"):
        replace(LAYOUT, page=[Array("rows", "bfloat16", (64, 6, 10), split_axis=1)])


def test_a_stop_writes_what_is_queued_or_says_what_it_lost(tmp_path, caplog):
    for name, seconds in {"patient": 60, "hurried": 0}.items():
        node, release = Node(tmp_path / name), threading.Event()
        node.store.disk_queue.submit(release.wait)
        node.save(A, flush=False)
        if seconds:
            threading.Timer(0.1, release.set).start()
        node.cache.close(seconds)
        with Node(tmp_path / name) as later:
            assert later.find(A).restorable == (3 if seconds else 0)
        assert ("bytes unwritten" in caplog.text) == (not seconds)
        release.set()
        assert node.store.flush()


def test_pages_in_any_memory_order_are_restored(node):
    node.save(A)
    pages = [{"rows": [torch.empty(10, 64, dtype=torch.bfloat16).T for _ in range(3)]} for _ in A]
    assert node.on().restore(node.cache.keys(A), PageViews(pages.__getitem__)).wait()
    torch.testing.assert_close(pages, list(map(true_page, A)), rtol=0, atol=0)
