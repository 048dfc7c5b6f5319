"""Whatever happens to the folder, a restore is right or is a miss, and the cause is counted."""

import errno
import fcntl
import os
import shutil
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from k3_plugin.cache.faults import CacheError
from k3_plugin.cache.format.record import HEADER_BYTES, Header, Sealer
from k3_plugin.cache.format.regions import Kind, Region
from tests.cache.disks import read_only, small_disk
from tests.cache.world import Node, assert_no_leak, prompt, ranks_of

A = prompt(1, 2, 3)


def flip(offset):
    def damage(path):
        data = bytearray(path.read_bytes())
        data[offset] ^= 1
        path.write_bytes(data)

    return damage


DAMAGE = {
    "a bit of the first array": (flip(HEADER_BYTES + 9), "corrupt"),
    "a bit of the last array": (flip(-1), "corrupt"),
    "a bit of the header": (flip(40), "corrupt"),
    "a bit of the secret's id": (flip(97), "corrupt"),
    "cut short": (lambda path: os.truncate(path, path.stat().st_size - 1), "corrupt"),
    "emptied": (lambda path: os.truncate(path, 0), "corrupt"),
    "too long": (lambda path: os.truncate(path, path.stat().st_size + 1), "corrupt"),
    "deleted": (lambda path: path.unlink(), "gone"),
}


@pytest.mark.parametrize("kind", Kind, ids=lambda kind: kind.name)
@pytest.mark.parametrize("damage", DAMAGE)
def test_c3_c4_c7_a_record_goes_bad_after_the_lookup(node, caplog, kind, damage):
    node.save(A[:1])
    node.save(A)
    assert node.find(A).restorable == 3
    do, cause = DAMAGE[damage]
    do(node.file(A[:2] if kind == Kind.PAGE else A, kind))

    assert node.restore(A) in (cause, "gone")  # another reader may see the discard first
    assert ("disk", cause) in node.faults()
    assert f"disk: {cause}" in caplog.text
    assert node.resume(A) == 1
    assert_no_leak(node)
    node.save(A)
    assert node.resume(A) == 3


def test_a_valid_record_in_the_wrong_place(node):
    node.save(A)
    shutil.copy(node.file(A[:1], Kind.PAGE), node.file(A[:2], Kind.PAGE))
    assert node.resume(A) == 0
    assert ("disk", "corrupt") in node.faults()


def test_c4_a_stalled_read_times_out_and_writes_nothing_later(tmp_path):
    with Node(tmp_path, timeout=0.5) as node:
        node.save(A)
        path, pipe = node.file(A, Kind.STATE), tmp_path / "pipe"
        data = path.read_bytes()
        path.unlink()
        os.mkfifo(pipe)
        os.link(pipe, path)

        restore, _, snapshot = node.start_restore(A)
        assert not restore.wait()
        assert restore.failure == "timeout"
        pipe.write_bytes(data)  # the good record arrives after all
        for thread in threading.enumerate():
            if thread.name == "k3-cache-read":
                thread.join(30)
        assert all(tensor.isnan().all() for layers in snapshot.values() for tensor in layers)
        assert ("restore", "timeout") in node.faults()


@pytest.mark.parametrize("damage", ["garbage", "deleted", "emptied", "pages zeroed"])
def test_a_damaged_index_is_rebuilt_with_every_record(tmp_path, caplog, damage):
    with Node(tmp_path) as node:
        node.save(A[:2], ranks_of(tp=2))
        node.save(A)
    index = tmp_path / "v1" / "index.sqlite"
    data = index.read_bytes()
    index.unlink()
    if damage != "deleted":
        index.write_bytes(
            {
                "garbage": os.urandom(9000),
                "emptied": b"",
                "pages zeroed": data[:8192].ljust(len(data), b"\0"),
            }[damage]
        )
    with Node(tmp_path) as node:
        node.find(A)
        node.store.flush()
        assert (node.resume(A), node.resume(A[:2])) == (3, 2)
        assert ("disk", "damaged_index") in node.faults()
        assert "damaged_index" in caplog.text
        assert_no_leak(node)


def test_the_folder_is_deleted_under_two_running_servers(tmp_path):
    with Node(tmp_path) as one, Node(tmp_path) as other:
        one.save(A)
        shutil.rmtree(tmp_path / "v1")
        assert other.resume(A) == 0
        other.save(A)
        assert one.resume(A) == 3


def test_a_full_disk(tmp_path, caplog):
    with small_disk(tmp_path, megabytes=2) as fill, Node(tmp_path, disk_bytes=10**9) as node:
        node.save(A)
        with fill():
            node.save(prompt(4, 5))
            assert (node.resume(A), node.resume(prompt(4, 5))) == (3, 0)
        assert ("disk", "disk_full") in node.faults()
        assert "disk_full" in caplog.text
        node.save(prompt(4, 5))
        assert node.resume(prompt(4, 5)) == 2
        assert_no_leak(node)


def test_a_disk_smaller_than_the_budget_evicts(tmp_path):
    with small_disk(tmp_path, megabytes=2), Node(tmp_path, disk_bytes=10**9) as node:
        for number in range(100):
            node.save(prompt(number, 1))
        assert (node.resume(prompt(0, 1)), node.resume(prompt(99, 1))) == (0, 2)
        assert node.faults() == set()


def test_a_passing_shortage_costs_a_miss_and_no_records(node, monkeypatch):
    def fail(error):
        def refuse(*args, **kwargs):
            raise error

        return refuse

    node.save(A)
    with monkeypatch.context() as patch:
        no_files = fail(OSError(errno.EMFILE, "too many open files"))
        patch.setattr("k3_plugin.cache.tiers.folder.open", no_files, raising=False)
        assert node.restore(A) == "unavailable"
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", fail(RuntimeError("can't start new thread")))
        assert node.restore(A) == "internal"
        assert node.cache.look_up(node.cache.keys(A)).wait().miss == "internal"
        node.save(prompt(8))
    node.save(prompt(8))
    assert (node.resume(A), node.resume(prompt(8))) == (3, 1)


def test_a_read_only_folder_still_serves(tmp_path, caplog):
    with Node(tmp_path) as node:
        node.save(A)
    with read_only(tmp_path), Node(tmp_path) as node:
        node.save(prompt(4, 5))
        assert (node.resume(A), node.resume(prompt(4, 5))) == (3, 0)
        assert ("disk", "read_only") in node.faults()
        assert "read_only" in caplog.text


def test_a_stuck_server_blocks_writes_but_not_reads(tmp_path):
    with Node(tmp_path) as node:
        node.save(A)
        node.store.disk.folder._lock_timeout = 0.5  # the setting would hurry the reads too
        with (tmp_path / "v1" / "lock").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            assert node.resume(A) == 3
            assert node.store.disk_queue.wait(60)
        assert node.faults() == {("disk", "timeout")}


def sealed(secret=None):
    record = np.arange(HEADER_BYTES + 40, dtype=np.uint8)
    Sealer(secret).seal(
        record, header := Header(b"k" * 32, b"p" * 32, 2, Region(Kind.PAGE, range(3)))
    )
    Sealer(secret).check(record, header.key, header.region)
    return record.tobytes(), header


def check(data, header, secret=None):
    Sealer(secret).check(np.frombuffer(data, np.uint8), header.key, header.region)


def test_every_single_bit_is_covered():
    data, header = sealed()
    for bit in range(8 * len(data)):
        with pytest.raises(CacheError):
            check((int.from_bytes(data) ^ 1 << bit).to_bytes(len(data)), header)


@settings(derandomize=True, max_examples=1000, deadline=None, database=None)
@given(st.integers(0, 220), st.integers(0, 220), st.binary(max_size=200))
def test_the_parser_accepts_only_the_record_itself(start, length, replacement):
    data, header = sealed()
    if (mutated := data[:start] + replacement + data[start + length :]) != data:
        with pytest.raises(CacheError):
            check(mutated, header)


def test_a_secret_authenticates_records():
    genuine, header = sealed("correct horse battery")
    forged = sealed("some other secret!")[0]
    with pytest.raises(CacheError, match="another K3_CACHE_SECRET"):
        check(forged, header, "correct horse battery")
    with pytest.raises(CacheError, match="checksum"):  # even with the secret's id copied in
        check(
            genuine[: HEADER_BYTES - 32] + forged[HEADER_BYTES - 32 :],
            header,
            "correct horse battery",
        )
