"""The copies to and from a GPU: against a model of one, and on a real one if there is one."""

import threading
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from k3_plugin.cache.api import PageViews
from k3_plugin.cache.transfer.copies import RankMemory
from k3_plugin.cache.transfer.gpu import GpuCopies
from k3_plugin.cache.transfer.share import Share
from tests.cache.world import WHOLE, k3_sized, nans_like, prompt, true_page, true_snapshot

A = prompt(1, 2, 3)


class Cuda:
    """Two of CUDA's rules: each thread starts on GPU 0, and a stream's work ends in order.

    The tensors stay on the CPU, whose device stands for the rank's GPU.
    """

    def __init__(self, monkeypatch):
        self.touched, self._thread = set(), threading.local()
        self.log, self._names = [], iter(["saves", "restores"])
        for name in ("set_device", "Stream", "current_stream", "stream"):
            monkeypatch.setattr(torch.cuda, name, getattr(self, name))
        monkeypatch.setattr(
            torch.Tensor, "record_stream", lambda _, to: self.log.append(f"{to.name} borrows")
        )

    def touch(self):
        self.touched.add(getattr(self._thread, "device", "GPU 0"))

    def set_device(self, device):
        self._thread.device = device

    def Stream(self, device):
        name, flowing = next(self._names), threading.Event()
        flowing.set()

        def synchronize():
            self.touch()
            assert flowing.wait(60)
            self.log.append(f"{name} is done")

        def record_event():
            self.log.append(f"{name} is marked")
            return SimpleNamespace(synchronize=synchronize)

        return SimpleNamespace(
            name=name,
            flowing=flowing,
            wait_stream=lambda other: self.log.append(f"{name} waits for {other.name}"),
            record_event=record_event,
        )

    def current_stream(self, device):
        return SimpleNamespace(name="the model")

    @contextmanager
    def stream(self, stream):
        self.touch()
        self.last_used = stream
        self.log.append(f"{stream.name} copies")
        yield


@pytest.fixture
def cuda(node, monkeypatch):
    cuda, device, empty = Cuda(monkeypatch), torch.device("cpu"), torch.empty

    def allocate(*arguments, pin_memory=False, **options):
        if pin_memory:
            cuda.touch()
        return empty(*arguments, **options)

    monkeypatch.setattr(torch, "empty", allocate)
    cuda.set_device(device)  # as the host does, on its own thread
    node.on()._memory._gpu = GpuCopies(device)
    return cuda


def test_no_thread_touches_another_gpu(node, cuda):
    node.save(A)
    assert node.resume(A) == 3
    assert cuda.touched == {torch.device("cpu")}


def test_a_copy_starts_after_the_models_work_and_ends_before_it_is_used(node, cuda):
    node.save(prompt(1), state=False)
    steps = ["waits for the model", "copies", "borrows", "is marked", "is done"]
    assert cuda.log == [f"saves {step}" for step in steps]

    node.save(prompt(1))
    cuda.log.clear()
    assert node.start_restore(prompt(1))[0].wait()
    first, *others = cuda.log
    assert first == "restores waits for the model"
    # The page and the snapshot are read on different threads.
    steps = ["copies", "is marked", "is done"]
    assert sorted(others) == sorted(2 * [f"restores {step}" for step in steps])


def test_a_restore_does_not_wait_for_a_save(node, cuda):
    node.save(A)
    (saves := cuda.last_used).flowing.clear()
    try:
        node.save(prompt(7), flush=False)
        assert node.start_restore(A)[0].wait()
        assert node.find(prompt(7)).stored == 0
    finally:
        saves.flowing.set()
    assert node.store.flush()
    assert node.resume(prompt(7)) == 1


@pytest.mark.triton
@pytest.mark.skipif(torch.cuda.is_available(), reason="fakes a GPU where there is none")
def test_a_k3_rank_copies_each_array_once_through_pinned_memory(monkeypatch):
    pytest.importorskip("triton")
    from tests.fake_gpu import DEVICE, fake_gpu

    cuda, layout = Cuda(monkeypatch), k3_sized(mla_layers=2, kda_layers=3)
    cuda.set_device(DEVICE)
    share = Share(layout, range(5), rank=7, ranks=8)
    with fake_gpu() as gpu:

        def layers(count, *shape, dtype=torch.bfloat16):
            return torch.empty(count, 4, *shape, dtype=dtype, device=DEVICE)[:, 2].unbind()

        page, history = {"rows": layers(2, 64, 576)}, layers(3, 3, 3, 12, 128)
        snapshot = {"state": layers(3, 12, 128, 128, dtype=torch.float32), "history": history}
        memory = RankMemory(layout, share, page, snapshot)
        for views, (region,) in zip((page, snapshot), share.held.values(), strict=True):
            gpu.transfers.clear()
            memory.copy_in(views, region, memory.copy_out(views, region)(), region)
            sizes = [sum(view.nbytes for view in each) for each in views.values()]
            expected = [(False, sum(sizes)), *((True, size) for size in sizes)]
            assert [(copy.to_gpu, copy.size) for copy in gpu.transfers] == expected
            assert all(copy.pinned and not copy.waits for copy in gpu.transfers)
    assert cuda.touched == {DEVICE}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_round_trip_on_the_last_gpu(node):
    device = torch.device("cuda", torch.cuda.device_count() - 1)

    def on_gpu(views):
        return {name: [view.to(device) for view in layers] for name, layers in views.items()}

    right = [*(on_gpu(true_page(h)) for h in A), on_gpu(true_snapshot(A[-1]))]
    restored, chain = list(map(nans_like, right)), node.cache.keys(A)
    with torch.cuda.device(device):
        node.cache.attach(*WHOLE, right[0], right[-1])
        node.cache.save(chain, PageViews(right.__getitem__), right[-1])
        assert node.store.flush()
        assert node.cache.restore(chain, PageViews(restored.__getitem__), restored[-1]).wait()
    torch.testing.assert_close(restored, right, rtol=0, atol=0)
