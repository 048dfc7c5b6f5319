"""Copies between a GPU and the host's RAM, through pinned memory and beside the model's stream."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor


class GpuCopies:
    """Saves and restores have a stream each, so that a restore never waits behind a write.

    A new thread's device is GPU 0. So whatever runs on the cache's threads sets the rank's device
    first, and for good: a `with` block would go back to GPU 0 at its end, and open a context there.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._saves, self._restores = torch.cuda.Stream(device), torch.cuda.Stream(device)

    def restore_after_host(self) -> None:
        self._restores.wait_stream(torch.cuda.current_stream(self._device))

    def copy_out(self, arrays: Sequence[Sequence[Tensor]], size: int) -> Callable[[], np.ndarray]:
        """Gather the arrays on the caller's stream, and return a function that waits for them.

        That returns a record of `size` bytes, which ends with the arrays.
        """
        gathered = torch.cat([torch.stack([*each]).flatten().view(torch.uint8) for each in arrays])
        pinned = torch.empty(size, dtype=torch.uint8, pin_memory=True)
        self._saves.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._saves):
            pinned[size - len(gathered) :].copy_(gathered, non_blocking=True)
        gathered.record_stream(self._saves)
        arrived = self._saves.record_event()

        def finish() -> np.ndarray:
            torch.cuda.set_device(self._device)
            arrived.synchronize()
            return pinned.numpy().copy()  # the RAM tier keeps it, and pinned memory is scarce

        return finish

    def copy_in(self, targets: Sequence[Sequence[Tensor]], arrays: Sequence[np.ndarray]) -> None:
        """Copy each layer of each array into its target, and wait for these copies only."""
        torch.cuda.set_device(self._device)
        with torch.inference_mode(), torch.cuda.stream(self._restores):
            for layers, array in zip(targets, arrays, strict=True):
                pinned = torch.empty(array.shape, dtype=layers[0].dtype, pin_memory=True)
                np.copyto(pinned.numpy(), array)
                staged = pinned.to(self._device, non_blocking=True)
                for target, values in zip(layers, staged, strict=True):
                    target.copy_(values)
            arrived = self._restores.record_event()
        arrived.synchronize()
