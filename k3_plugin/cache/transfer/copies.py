"""Copies between a host's tensors and records. A GPU uses pinned memory and a side stream."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from k3_plugin.cache.format.arrays import Layout, UnknownLayoutError
from k3_plugin.cache.format.record import HEADER_BYTES, Record, payload_arrays, record_bytes
from k3_plugin.cache.format.regions import Kind, Region

_AS_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}

# One page or snapshot in the host's memory: by `Array.name`, a view for each of the rank's layers.
Views = Mapping[str, Sequence[Tensor]]


class PageViews(NamedTuple):
    """A chain's pages from `first` on. `at(i)` gives page i, counted from the chain's start."""

    at: Callable[[int], Views]
    first: int = 0


class RankMemory:
    """Knows which layers and heads one rank holds, and copies them in and out."""

    def __init__(
        self, layout: Layout, layers: range, rank: int, ranks: int, page: Views, snapshot: Views
    ) -> None:
        self._layout, self.held = layout, layout.regions_of(layers, rank, ranks)
        self.pages, self.state = self.held[Kind.PAGE], self.held[Kind.STATE]
        self.writes_pages = rank == 0 and bool(self.pages.cells)  # the others hold copies
        for kind, views in zip(Kind, (page, snapshot), strict=True):
            self._check(views, self.held[kind])
        self._device = next(t for each in (*page.values(), *snapshot.values()) for t in each).device
        self._side = None if self._device.type == "cpu" else torch.cuda.Stream(self._device)

    def follow_host(self) -> None:
        """Order later copies after all that the host has queued, such as zeroing new blocks."""
        if self._side:
            self._side.wait_stream(torch.cuda.current_stream(self._device))

    def copy_out(self, views: Views, region: Region) -> Callable[[], Record]:
        """Start a copy, and return a function that waits for it. The views are free at once."""
        size, arrays = record_bytes(self._layout, region), self._select(views, region)
        if not self._side:
            record = np.empty(size, np.uint8)
            payload = payload_arrays(record, self._layout, region)
            for out, layers in zip(payload, arrays, strict=True):
                # NumPy, since torch would start a second team of threads beside the model's.
                np.stack([view.numpy() for view in layers], out=out)
            return lambda: record

        gathered = torch.cat([torch.stack(layers).flatten().view(torch.uint8) for layers in arrays])
        pinned = torch.empty(size, dtype=torch.uint8, pin_memory=True)
        self.follow_host()
        with torch.cuda.stream(self._side):
            pinned[HEADER_BYTES:].copy_(gathered, non_blocking=True)
        gathered.record_stream(self._side)
        arrived = self._side.record_event()

        def finish() -> Record:
            arrived.synchronize()
            return pinned.numpy().copy()  # the RAM tier keeps it, and pinned memory is scarce

        return finish

    def copy_in(self, views: Views, wanted: Region, record: Record, region: Region) -> None:
        """Copy in the part of `wanted` that a record of `region` has, and wait for the copy."""
        common = region.overlap(wanted)
        arrays = [a[common.inside(region)] for a in payload_arrays(record, self._layout, region)]
        for array, targets in zip(arrays, self._select(views, common), strict=True):
            if not self._side:
                for target, values in zip(targets, array, strict=True):
                    np.copyto(target.numpy(), values)
                continue
            with torch.inference_mode(), torch.cuda.stream(self._side):
                pinned = torch.empty(array.shape, dtype=targets[0].dtype, pin_memory=True)
                np.copyto(pinned.numpy(), array)
                staged = pinned.to(self._device, non_blocking=True)
                for target, layer in zip(targets, staged, strict=True):
                    target.copy_(layer)
                self._side.synchronize()

    def _select(self, views: Views, region: Region) -> list[list[Tensor]]:
        """Cut each array's layers to a region, with heads first and as integers, like a record."""
        layers, heads = region.inside(self.held[region.kind])
        return [
            [_heads_first(view, array.split_axis)[heads] for view in views[array.name][layers]]
            for array in self._layout.arrays[region.kind]
        ]

    def _check(self, views: Views, held: Region) -> None:
        """Refuse memory that differs from its description, as it would be restored wrong."""
        for array in self._layout.arrays[held.kind]:
            shape = list(array.shape)
            if array.split_axis is not None:
                shape[array.split_axis] = len(held.heads)
            expected = [(shape, f"torch.{array.dtype}")] * len(held.layers)
            found = [(list(view.shape), str(view.dtype)) for view in views.get(array.name, ())]
            if found != expected:
                raise UnknownLayoutError(
                    f"its {array.name} has {len(found)} layers like {found[:1]}, "
                    f"not {len(expected)} of {expected[:1]}"
                )


def _heads_first(view: Tensor, split_axis: int | None) -> Tensor:
    view = view.view(_AS_INTEGERS[view.itemsize])  # NumPy has no bf16 or fp8
    return view[None] if split_axis is None else view.movedim(split_axis, 0)
