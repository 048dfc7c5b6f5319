"""Brings the experts that a step picks from disk, while the step computes.

The work is done by threads of the C++ library, in csrc/paging. A step only hands them ids.
"""

import ctypes
import weakref
from typing import NamedTuple

import torch
from torch import Tensor

from k3_kernels import pages
from k3_kernels.cpu_runtime import FLOATS, exported, launch, require
from k3_kernels.experts import EarlyRouter

# Reading stays this far ahead of the arithmetic. That covers one token's experts of a K3 layer,
# 281 MB. Reading further would evict dense weights where memory is short.
WINDOW_BYTES = 320 * 2**20
# More tokens pick many windows of experts, and a guess might be evicted before its turn came.
_MOST_TOKENS_TO_GUESS = 16


class Counts(NamedTuple):
    """How many experts a pager has dealt with. Guesses count only if they were not in memory."""

    checked: int
    read: int
    guessed: int
    guessed_right: int
    read_on_guess: int


class Pager:
    def __init__(self, extents: Tensor) -> None:
        """Takes int64 [E, parts, 4]: for each expert's tensors, `Extent` of csrc/paging/pages.h."""
        require("extents", extents, [None, None, 4], [torch.int64], dense=3)
        address, size = ctypes.c_void_p, ctypes.c_int64
        open_pager = exported("open_pager", address, address, size, size, size)
        self.handle: int = open_pager(extents.data_ptr(), *extents.shape[:2], WINDOW_BYTES)
        weakref.finalize(self, exported("close_pager", None, address), self.handle).atexit = False

    def read_ahead(self, ids: Tensor) -> None:
        require("ids", ids, [None, None], [torch.int32], dense=0)
        launch("read_ahead", ids, self.handle)

    def guess(self, x: Tensor, router: EarlyRouter) -> None:
        rescale, weight, bias, routing, first = router
        require("x", x, [None, None], FLOATS)
        tokens, width = x.shape
        require("rescale", rescale, [width], [torch.float32])
        require("router", weight, [None, width], FLOATS)
        require("bias", bias, [len(weight)], [torch.float32])
        if tokens > _MOST_TOKENS_TO_GUESS:
            return
        rescaled, logits, weights = (
            rescale.new_empty(tokens, size) for size in (width, len(weight), routing.top_k)
        )
        ids = x.new_empty(weights.shape, dtype=torch.int32)
        tensors = (x, rescale, weight, rescaled, ids, weights, logits, bias)
        rule = (routing.groups, routing.top_groups, routing.renormalize, float(routing.scale))
        launch("guess", *tensors, *rule, self.handle, first)

    def counts(self) -> Counts:
        values = (ctypes.c_int64 * len(Counts._fields))()
        exported("pager_counts", None, ctypes.c_void_p, ctypes.c_void_p)(self.handle, values)
        return Counts(*values)


def open_pager(extents: Tensor) -> Pager | None:
    """Takes the start and end address of each expert's tensors, as int64 [E, parts, 2].

    Returns None if none of them is mapped from a file.
    """
    starts = extents[..., 0].contiguous()
    lowest, highest = int(starts.min()), int(starts.max())
    described = extents.new_zeros(*starts.shape, 4)
    for mapping in pages.mapped_files():
        if mapping.span.start <= highest and lowest < mapping.span.stop:
            inside = (mapping.span.start <= starts) & (starts < mapping.span.stop)
            facts = extents.new_tensor([mapping.drive, pages.reveals_cache(mapping.file)])
            described[inside, :2], described[inside, 2:] = extents[inside], facts
    return Pager(described) if described.any() else None
