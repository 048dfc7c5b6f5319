"""Experts that are mapped from a file, with the page cache emptied as memory pressure would."""

import mmap
import os
import re
import sys
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from k3_kernels import pages
from k3_kernels.experts import Expert, Matrix, paging
from k3_kernels.kernel_set import load_kernels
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
            return Matrix(*(shard.tensor(f"{e:02}.{role}.{part}") for part in range(2)))

        mapped = [Expert(*(matrix(e, role) for role in range(3))) for e in range(COUNT)]
        self.starts = [expert.gate.values.data_ptr() for expert in mapped]
        self.in_memory = self.kernels.pack_experts(experts, CPU)
        self.mapped = self.kernels.pack_experts(mapped, CPU)
        # These experts are smaller than what the system would read around a fault.
        shard._mapping.madvise(mmap.MADV_RANDOM)
        self.evict()

    def evict(self):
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
            if any(pages.is_cached(range(start + at, start + at + 1)) for at in inner)
        ]

    def run(self, ids):
        """Returns how many experts were read ahead."""
        x, weights = torch.randn(len(ids), WIDTH), torch.rand(ids.shape)
        before = self.mapped.pager.experts_read
        self.mapped.read_ahead(ids)
        actual, expected = (
            self.kernels.run_experts(x, experts, ids, weights, SITU)
            for experts in (self.mapped, self.in_memory)
        )
        assert torch.equal(actual, expected)
        return self.mapped.pager.experts_read - before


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


@pytest.mark.parametrize("populates", [True, False], ids=["new Linux", "old Linux"])
def test_pages_are_read_with_no_kernel_touching_them(stored, monkeypatch, populates):
    monkeypatch.setattr(paging, "_PIECE_BYTES", 150_000)
    if not populates:
        monkeypatch.setattr(pages, "_MADV_POPULATE_READ", -1)
    for _ in stored.mapped.pager.windows(int32([[8, 3]], CPU)):
        pass
    # The older advice does not wait for the disk.
    spans = [range(stored.starts[e], stored.starts[e] + EXPERT_BYTES) for e in (3, 8)]
    deadline = time.monotonic() + 60
    while not all(map(pages.is_cached, spans)):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert stored.cached() == [3, 8]


def test_m10_reading_stays_one_window_ahead_and_changes_no_bit(stored, monkeypatch):
    monkeypatch.setattr(paging, "WINDOW_BYTES", 2 * EXPERT_BYTES)
    stored.run(int32([[1, 6]], CPU))
    ids = torch.rand(30, COUNT).argsort(1)[:, :5].int()
    assert stored.run(ids) == COUNT - 2

    stored.evict()
    stored.run(int32([[1, 6]], CPU))
    pager = stored.mapped.pager
    before = pager.experts_read
    seen = [(w.start, w.arriving.tolist(), pager.experts_read - before) for w in pager.windows(ids)]
    assert seen == [
        (0, [1, 0, 1], 4),
        (3, [1, 1], 6),
        (5, [1, 0, 1], 8),
        (8, [1, 1], 10),
        (10, [1, 1], 10),
    ]


def test_an_expert_counts_as_in_use_only_from_its_second_time(stored):
    def referenced_bytes():
        pattern = rf"{re.escape(str(stored.path))}\n.*?Referenced: +(\d+)"
        return 1024 * int(re.search(pattern, Path("/proc/self/smaps").read_text(), re.S)[1])

    ids = int32([[3, 4, 5, 6]], CPU)
    stored.run(ids)
    assert referenced_bytes() < EXPERT_BYTES
    stored.run(ids)
    assert referenced_bytes() > 3 * EXPERT_BYTES


def test_the_model_asks_for_its_experts_before_its_dense_products(monkeypatch):
    model, events = open_model(TINY, kernels="cpu"), []
    _, moe = model.layers[1]

    def record(owner, name):
        call = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: (events.append(name), call(*args))[1])

    record(moe.experts.pager, "_chosen")
    record(moe.shared, "partial_sum")
    record(moe, "to_latent")
    record(moe.experts.pager, "windows")
    extend(Caches(model), {0: [1, 2, 3]})
    assert events == ["_chosen", "partial_sum", "to_latent", "windows"]
