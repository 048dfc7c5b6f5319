"""Copies between a host's tensors and records."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from k3_plugin.cache.format.arrays import Layout, UnknownLayoutError
from k3_plugin.cache.format.record import Record, payload_arrays, payload_offsets, record_bytes
from k3_plugin.cache.format.regions import Kind, Region
from k3_plugin.cache.transfer.gpu import GpuCopies
from k3_plugin.cache.transfer.share import Share

_AS_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
# Unlike `ctypes.memmove`, this keeps the interpreter's lock.
_memmove = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("memmove", ctypes.PyDLL(None))
)

# One page or snapshot in the host's memory: by `Array.name`, a view for each of the rank's layers.
Views = Mapping[str, Sequence[Tensor]]


class PageViews(NamedTuple):
    """A chain's pages from `first` on. `at(i)` gives page i, counted from the chain's start."""

    at: Callable[[int], Views]
    first: int = 0


class RankMemory:
    """Copies one rank's layers and heads in and out."""

    def __init__(self, layout: Layout, share: Share, page: Views, snapshot: Views) -> None:
        self._layout, self.share = layout, share
        for kind, views in zip(Kind, (page, snapshot), strict=True):
            for held in share.held[kind]:
                self._check(views, held)
        device = next(t for each in (*page.values(), *snapshot.values()) for t in each).device
        self._gpu = None if device.type == "cpu" else GpuCopies(device)
        self._runs = cache(self._find_runs)

    def follow_host(self) -> None:
        """Order later restores after all that the host has queued, such as zeroing new blocks."""
        if self._gpu:
            self._gpu.restore_after_host()

    def copy_out(self, views: Views, region: Region) -> Callable[[], Record]:
        """Start a copy, and return a function that waits for it. The views are free at once."""
        size, arrays = record_bytes(self._layout, region), self._select(views, region)
        if self._gpu:
            return self._gpu.copy_out(arrays, size)
        record = np.empty(size, np.uint8)
        for out, layers in zip(payload_arrays(record, self._layout, region), arrays, strict=True):
            # NumPy, since torch would start a second team of threads beside the model's.
            np.stack([view.numpy() for view in layers], out=out)
        return lambda: record

    def copy_in(self, views: Views, wanted: Region, record: Record, region: Region) -> None:
        """Copy in the part of `wanted` that a record of `region` has, and wait for the copy."""
        if not self._gpu and self._copy_whole_layers(views, wanted, record, region):
            return
        common = region.overlap(wanted)
        arrays = [a[common.inside(region)] for a in payload_arrays(record, self._layout, region)]
        if self._gpu:
            self._gpu.copy_in(self._select(views, common), arrays)
            return
        for array, targets in zip(arrays, self._select(views, common), strict=True):
            for target, values in zip(targets, array, strict=True):
                np.copyto(target.numpy(), values)

    def _copy_whole_layers(
        self, views: Views, wanted: Region, record: Record, region: Region
    ) -> bool:
        """Copy a page as raw bytes, if each of its layers lies in one piece. Return whether it did.

        Each torch or NumPy op gives up the interpreter's lock, which costs more than such a copy.
        """
        runs = self._runs(wanted, region)
        if not runs or len(record) != record_bytes(self._layout, region):
            return False
        start, copies = record.ctypes.data, []
        for name, layers, offsets in runs:
            size = offsets.step
            for view, offset in zip(views[name][layers], offsets, strict=True):
                if view.nbytes != size or not view.is_contiguous():
                    return False
                copies.append((view.data_ptr(), start + offset, size))
        for copy in copies:
            _memmove(*copy)
        return True

    def _find_runs(self, wanted: Region, region: Region) -> list[tuple[str, slice, range]]:
        """Return each array's name, which of this rank's layers to copy, and where each starts."""
        arrays = self._layout.arrays_in(region)
        if region.kind != Kind.PAGE or any(array.split_axis is not None for array in arrays):
            return []
        common = region.overlap(wanted)
        return [
            (array.name, self._place(common)[0], offsets[common.inside(region)[0]])
            for array, offsets in payload_offsets(self._layout, region)
        ]

    def _place(self, region: Region) -> tuple[slice, ...]:
        """Return which of this rank's layers and heads make up a region."""
        return region.inside(
            next(p for p in self.share.held[region.kind] if p.overlap(region).cells)
        )

    def _select(self, views: Views, region: Region) -> list[list[Tensor]]:
        """Cut each array's layers to a region, with heads first and as integers, like a record."""
        layers, heads = self._place(region)
        return [
            [_heads_first(view, array.split_axis, heads) for view in views[array.name][layers]]
            for array in self._layout.arrays_in(region)
        ]

    def _check(self, views: Views, held: Region) -> None:
        """Refuse memory that differs from its description, as it would be restored wrong."""
        for array in self._layout.arrays_in(held):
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


def _heads_first(view: Tensor, split_axis: int | None, heads: slice) -> Tensor:
    view = view.view(_AS_INTEGERS[view.itemsize])  # NumPy has no bf16 or fp8
    return view[None] if split_axis is None else view.movedim(split_axis, 0)[heads]
