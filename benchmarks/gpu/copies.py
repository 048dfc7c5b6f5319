"""Checks the tiered cache's copies to and from the GPU, and times them beside a pinned copy."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import chain
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from benchmarks.gpu.report import OURS, Outcome
from benchmarks.gpu.timers import wall_seconds
from benchmarks.gpu.worker import Item, Work
from k3_plugin.cache.transfer.gpu import GpuCopies

# One of 8 ranks' arrays in K3, as the integers that the cache sees: layers, then a layer's shape.
_RECORDS = {
    "a snapshot": [((69, 12, 128, 128), torch.int32), ((69, 12, 3, 3, 128), torch.int16)],
    "a page": [((24, 1, 64, 576), torch.int16)],
}
_HEADER_BYTES = 256  # any room before the arrays will do
_BUSY_CYCLES = 2 * 10**8  # about a tenth of a second


def run(work: Work) -> None:
    with _streams_on_the_cpu() if work.rehearsal else nullcontext():
        work.do(item for name in _RECORDS for item in _items(work, name))


def _items(work: Work, name: str) -> Iterator[Item]:
    copies, device, repeats = GpuCopies(work.device), work.device, 1 if work.rehearsal else 21
    arrays = [torch.randint(2**15, shape, dtype=dtype) for shape, dtype in _RECORDS[name]]
    payload = np.concatenate([array.numpy().reshape(-1).view(np.uint8) for array in arrays])
    # As in a host's pool, each layer has an allocation of its own.
    sources = [[layer.to(device, copy=True) for layer in array] for array in arrays]
    targets = [[torch.zeros_like(layer) for layer in layers] for layers in sources]

    def timed(call: Callable[[], object], is_right: bool = True) -> Outcome:
        if not is_right:
            return Outcome("failed", "The bytes that arrived are not those that were sent.")
        seconds = wall_seconds(call, repeats)
        return Outcome("passed", figures={"seconds": seconds, "bytes": payload.nbytes})

    def behind_the_model(layers: list[list[Tensor]], factor: int) -> None:
        """Queues a late write on the model's stream. A copy that does not wait for it is wrong."""
        values = [array.to(device) * factor for array in arrays]
        for layer in chain(*layers):
            layer.fill_(1)
        if not work.rehearsal:
            torch.cuda._sleep(_BUSY_CYCLES)
        for layer, value in zip(chain(*layers), chain(*values), strict=True):
            layer.copy_(value)

    def save() -> Outcome:
        def call() -> np.ndarray:
            return copies.copy_out(sources, _HEADER_BYTES + payload.nbytes)()

        call()  # the first allocation of pinned memory waits for the GPU, which would hide a fault
        behind_the_model(sources, 1)
        return timed(call, np.array_equal(call()[_HEADER_BYTES:], payload))

    def restore() -> Outcome:
        call = partial(copies.copy_in, targets, [array.numpy() for array in arrays])
        copies.restore_after_host()
        call()
        behind_the_model(targets, 0)
        copies.restore_after_host()
        call()
        arrived = [torch.stack(layers).cpu() for layers in targets]
        return timed(call, all(map(torch.equal, arrived, arrays)))

    def pinned_copy(to_gpu: bool) -> Outcome:
        pinned = torch.empty(payload.nbytes, dtype=torch.uint8, pin_memory=True)
        on_gpu = torch.empty_like(pinned, device=device)
        return timed(partial(on_gpu.copy_, pinned) if to_gpu else partial(pinned.copy_, on_gpu))

    for case, ours, to_gpu in (
        (f"Saving {name}", save, False),
        (f"Restoring {name}", restore, True),
    ):
        yield Item(case, OURS, ours)
        yield Item(case, "pinned copy", partial(pinned_copy, to_gpu))


@contextmanager
def _streams_on_the_cpu() -> Iterator[None]:
    """Lets a rehearsal run the copies, with streams that do nothing and no pinning."""
    empty = torch.empty
    with ExitStack() as stack:
        for name in ("Stream", "current_stream", "stream", "set_device"):
            stack.enter_context(mock.patch.object(torch.cuda, name))
        stack.enter_context(mock.patch.object(torch.Tensor, "record_stream"))
        unpinned = lambda *sizes, pin_memory=False, **options: empty(*sizes, **options)  # noqa: E731
        stack.enter_context(mock.patch.object(torch, "empty", unpinned))
        yield
