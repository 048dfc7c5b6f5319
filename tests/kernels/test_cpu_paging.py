"""Experts that are mapped from a file, with the page cache emptied as memory pressure would."""

import ctypes
import gc
import mmap
import os
import re
import resource
import signal
import sys
import time
import weakref
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from benchmarks.paging.guesses import right_guesses
from demo import MODEL
from k3_kernels import pages
from k3_kernels.experts import EarlyRouter, Expert, Matrix, paging
from k3_kernels.formats.mxfp4 import MXFP4
from k3_kernels.kernel_set import load_kernels
from k3_kernels.routing import Routing
from k3_plugin.checkpoint.shard import Shard
from k3_plugin.serving.standalone import Caches, extend, open_model
from tests.checkpoints import TINY
from tests.kernels.checks import int32
from tests.kernels.test_cpu_paths import CPU, random_experts
from tests.kernels.test_experts import SITU

pytestmark = [
    pytest.mark.cpu_kernels,
    pytest.mark.skipif(sys.platform != "linux", reason="paging is advised only on Linux"),
]

COUNT, WIDTH, INNER = 12, 512, 256
EXPERT_BYTES = 3 * WIDTH * INNER * 17 // 32


def is_cached(address, size=1):
    offset = address % mmap.PAGESIZE
    flags = ctypes.create_string_buffer(-(-(offset + size) // mmap.PAGESIZE))
    span = ctypes.c_void_p(address - offset), ctypes.c_size_t(offset + size)
    assert ctypes.CDLL(None).mincore(*span, flags) == 0
    return 0 not in flags.raw


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def threads(name):
    """The /proc folders of this process's threads of that name."""
    comms = Path("/proc/self/task").glob("*/comm")
    return [comm.parent for comm in comms if comm.read_text().strip() == name]


def wait_for_the_pager():
    """Returns once its threads all sleep, with the number of times that they have gone to sleep."""

    def look():
        tasks = threads("k3-pager") + threads("k3-reader")
        text = "".join((task / "status").read_text() for task in tasks)
        sleeps = sum(map(int, re.findall(r"^voluntary_ctxt_switches:\s+(\d+)", text, re.M)))
        return sleeps if text.count("(sleeping)") == len(tasks) else None

    wait_until(lambda: (sleeps := look()) is not None and sleeps == look())
    return look()


class Stored:
    """The same experts in memory and in a file, where each one's tensors lie together."""

    def __init__(self, path):
        self.kernels, self.path = load_kernels("cpu", CPU), path
        experts = random_experts("mxfp4", COUNT, WIDTH, INNER)
        tensors = {
            f"{e:02}.{role}.{part}": experts[e][role][part].contiguous()
            for e in range(COUNT)
            for role in range(3)
            for part in range(2)
        }
        save_file(tensors, path)
        self.shard = shard = Shard(path)

        def matrix(e, role):
            return Matrix(*(shard.tensor(f"{e:02}.{role}.{part}") for part in range(2)), MXFP4)

        self.experts = mapped = [
            Expert(*(matrix(e, role) for role in range(3))) for e in range(COUNT)
        ]
        self.starts = [expert.gate.values.data_ptr() for expert in mapped]
        self.in_memory = self.kernels.pack_experts(experts, CPU)
        self.mapped = self.kernels.pack_experts(mapped, CPU)
        # These experts are smaller than what the system would read around a fault.
        shard._mapping.madvise(mmap.MADV_RANDOM)
        self.evict()

    def evict(self):
        wait_for_the_pager()
        self.shard._mapping.madvise(mmap.MADV_DONTNEED)
        with self.path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        if self.cached():
            pytest.skip("this file system keeps its files in memory")

    def cached(self):
        """The experts that have a page in memory, leaving out pages that neighbours share."""
        inner = range(mmap.PAGESIZE, EXPERT_BYTES - mmap.PAGESIZE, mmap.PAGESIZE)
        return [
            expert
            for expert, start in enumerate(self.starts)
            if any(is_cached(start + at) for at in inner)
        ]

    def run(self, ids):
        """Returns how many experts were read ahead."""
        x, weights = torch.randn(len(ids), WIDTH), torch.rand(ids.shape)
        before = self.mapped.pager.counts().read
        self.mapped.read_ahead(ids)
        actual, expected = (
            self.kernels.run_experts(x, experts, ids, weights, SITU)
            for experts in (self.mapped, self.in_memory)
        )
        assert torch.equal(actual, expected)
        return self.mapped.pager.counts().read - before

    def guess(self, experts, first, times=1):
        """Shows the pager a router that picks these, and lets it finish."""
        router = torch.zeros(first + COUNT, 8)
        router[[first + expert for expert in experts], 0] = torch.linspace(2, 1, len(experts))
        bias, routing = torch.zeros(len(router)), Routing(len(experts))
        early = EarlyRouter(-torch.ones(8), router, bias, routing, first)
        for _ in range(times):
            self.mapped.guess(-torch.ones(1, 8), early)
        wait_for_the_pager()


@pytest.fixture(params=[True, False], ids=["own file", "another's file"])
def stored(request, tmp_path, monkeypatch):
    if not request.param:
        monkeypatch.setattr(pages, "reveals_cache", lambda file: False)
    return Stored(tmp_path / "experts.safetensors")


def test_only_the_chosen_experts_are_read_and_only_when_missing(stored):
    assert stored.in_memory.pager is None
    assert stored.run(int32([[7, 2, -1], [2, 9, COUNT]], CPU)) == 3
    assert stored.cached() == [2, 7, 9]
    assert stored.run(int32([[9, 2, 7]], CPU)) == 0
    assert stored.run(int32([[9, 4, 7]], CPU)) == 1
    stored.evict()
    assert stored.run(int32([[9, 4, 7]], CPU)) == 3


def resize_experts(monkeypatch, count, width):
    sizes = {"COUNT": count, "WIDTH": width, "INNER": width}
    for name, size in (sizes | {"EXPERT_BYTES": 3 * width**2 * 17 // 32}).items():
        monkeypatch.setitem(globals(), name, size)


def test_a_sweep_drops_the_experts_that_were_evicted_before_and_spares_the_rest(
    tmp_path, monkeypatch
):
    resize_experts(monkeypatch, count=16, width=1024)
    stored = Stored(tmp_path / "experts.safetensors")
    sweep = int32([range(16)], CPU)

    def mostly_cached():
        """Linux may not give up the last few pages that a core has read."""
        wait_for_the_pager()
        offsets = range(0, EXPERT_BYTES, mmap.PAGESIZE)
        counts = [sum(is_cached(start + at) for at in offsets) for start in stored.starts]
        return {expert for expert, count in enumerate(counts) if 2 * count > len(offsets)}

    assert stored.run(sweep) == 16
    assert mostly_cached() == set(range(16))

    stored.evict()
    assert stored.run(int32([[0, 1, 2]], CPU)) == 3
    assert mostly_cached() == {0, 1, 2}

    # One more stays after each sweep, so a model that fits ends up in memory.
    for kept in (14, 13, 12):
        held = mostly_cached()
        assert stored.run(sweep) == 16 - len(held)
        assert mostly_cached() == held | {kept}


def test_a_large_expert_is_read_in_huge_pages_and_its_neighbours_are_not(tmp_path, monkeypatch):
    resize_experts(monkeypatch, count=3, width=2048)
    stored = Stored(tmp_path / "experts.safetensors")
    (mapping,) = (m for m in pages.mapped_files() if stored.starts[0] in m.span)
    if mapping.span.start % 2**21 or not Path("/sys/kernel/mm/transparent_hugepage").exists():
        pytest.skip("this system does not map files for huge pages")
    before = resource.getrusage(resource.RUSAGE_SELF).ru_majflt
    assert stored.run(int32([[1]], CPU)) == 1
    assert stored.cached() == [1]
    # Small pages are requested ahead, so only a huge one is read by a fault.
    assert resource.getrusage(resource.RUSAGE_SELF).ru_majflt - before >= 2


def test_pages_are_read_with_no_kernel_touching_them(stored):
    stored.mapped.read_ahead(int32([[8, 3]], CPU))
    wait_until(lambda: all(is_cached(stored.starts[e], EXPERT_BYTES) for e in (3, 8)))
    assert stored.cached() == [3, 8]


def test_m10_reading_stays_one_window_ahead_and_changes_no_bit(tmp_path, monkeypatch):
    monkeypatch.setattr(paging, "WINDOW_BYTES", 3 * EXPERT_BYTES)
    stored = Stored(tmp_path / "experts.safetensors")
    stored.run(int32([[1, 6]], CPU))
    ids = torch.rand(30, COUNT).argsort(1)[:, :5].int()
    stored.mapped.read_ahead(ids)
    wait_for_the_pager()
    assert stored.cached() == [0, 1, 2, 3, 6]
    assert stored.run(ids) == COUNT - 5


def test_an_expert_counts_as_in_use_only_from_its_second_time(stored):
    def referenced_bytes():
        wait_for_the_pager()
        pattern = rf"{re.escape(str(stored.path))}\n.*?Referenced: +(\d+)"
        return 1024 * int(re.search(pattern, Path("/proc/self/smaps").read_text(), re.S)[1])

    ids = int32([[3, 4, 5, 6]], CPU)
    stored.run(ids)
    assert referenced_bytes() < EXPERT_BYTES
    stored.run(ids)
    assert referenced_bytes() > 3 * EXPERT_BYTES


def test_experts_that_stay_in_memory_wake_no_thread_until_one_is_evicted(stored):
    ids = int32([[3, 4, 5, 6]], CPU)
    assert [stored.run(ids) for _ in range(3)] == [4, 0, 0]
    sleeps, counts = wait_for_the_pager(), stored.mapped.pager.counts()
    for _ in range(5):
        stored.run(ids)
    assert (wait_for_the_pager(), stored.mapped.pager.counts()) == (sleeps, counts)

    # One call pays with faults of its own, and the next looks again.
    stored.evict()
    assert stored.run(ids[:, :1]) == 0
    assert stored.run(ids) == 3


def test_layers_share_threads_and_each_drive_has_its_own(tmp_path, monkeypatch):
    ids = int32([[1, 10]], CPU)
    assert Stored(tmp_path / "first").run(ids) == 2
    readers = len(threads("k3-reader"))
    assert Stored(tmp_path / "second").run(ids) == 2
    assert (len(threads("k3-pager")), len(threads("k3-reader"))) == (1, readers)

    def on_two_drives():
        (whole,) = (m for m in mapped_files() if m.file.name == "third")
        halves = whole.span[: len(whole.span) // 2], whole.span[len(whole.span) // 2 :]
        return [whole._replace(span=half, drive=-1 - n) for n, half in enumerate(halves)]

    mapped_files = pages.mapped_files
    monkeypatch.setattr(pages, "mapped_files", list)
    stored = Stored(tmp_path / "third")
    monkeypatch.setattr(pages, "mapped_files", on_two_drives)
    stored.mapped = stored.kernels.pack_experts(stored.experts, CPU)
    assert stored.run(ids) == 2
    assert len(threads("k3-reader")) == readers + 2 * 8


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_forked_child_starts_readers_of_its_own(stored):
    stored.run(int32([[0]], CPU))
    stored.mapped.read_ahead(int32([[1, 2]], CPU))
    if not (child := os.fork()):
        try:
            signal.alarm(60)
            torch.set_num_threads(1)
            stored.run(int32([[1, 2]], CPU))
            os._exit(stored.run(int32([[7, 8, 9]], CPU)))
        finally:
            os._exit(99)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3


def test_a_pager_may_be_dropped_while_it_reads(tmp_path):
    stored = Stored(tmp_path / "experts.safetensors")
    stored.mapped.read_ahead(int32([list(range(COUNT))], CPU))
    pager = weakref.ref(stored.mapped.pager)
    del stored
    gc.collect()
    assert pager() is None
    assert Stored(tmp_path / "next.safetensors").run(int32([[2, 5]], CPU)) == 2


def test_m10_guesses_are_read_while_most_are_right_and_change_no_bit(tmp_path):
    stored = Stored(tmp_path / "experts.safetensors")
    guessed = [9, 2, 7, 4, 11, 0, 5, 6]

    def step(chosen, times=1):
        """Returns the experts that were read on the guess, and how many had to be read after."""
        stored.evict()
        stored.guess(guessed, 3, times)
        return stored.cached(), stored.run(int32([chosen], CPU))

    def counts():
        return stored.mapped.pager.counts()[2:]

    # Nothing is guessed until an expert has been missing.
    assert step([1], times=8) == ([], 1)
    assert counts() == (0, 0, 0)

    # One guess in eight is then scored, and only the ranks that prove right are read.
    half_right = [9, 2, 7, 4, 3]
    assert [step(half_right, times=8) for _ in range(4)] == [([], 5)] * 4
    assert step(half_right) == ([2, 4, 7, 9], 1)
    assert counts() == (40, 20, 4)

    assert [step([1])[0] for _ in range(3)] == [[2, 4, 7, 9], [2, 4, 7, 9], []]


def test_the_model_asks_for_its_experts_before_its_dense_products(monkeypatch):
    model, events = open_model(TINY, kernels="cpu"), []
    _, moe = model.layers[1]

    def record(owner, name):
        call = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: (events.append(name), call(*args))[1])

    record(moe.experts.pager, "read_ahead")
    record(moe, "guess_next")
    record(moe.shared, "partial_sum")
    record(moe, "to_latent")
    extend(Caches(model), {0: [1, 2, 3]})
    assert events == ["read_ahead", "guess_next", "partial_sum", "to_latent"]


def test_most_of_a_trained_models_guesses_are_right():
    """A guess at 2 of its 8 experts would be right a quarter of the time by chance."""
    likeliest, second = right_guesses(MODEL, chats=1).float().mean(0)
    assert likeliest > second > 0.5
