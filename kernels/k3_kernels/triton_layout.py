"""Describes strided tensors to a kernel, and finds the tiles of a ragged batch.

Kernels widen an index to int64 before they multiply it by a stride.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor


class Rows(NamedTuple):
    """A 2-D tensor and its row stride, as one kernel argument. Each row is contiguous."""

    base: tl.tensor
    stride: int


class Stack(NamedTuple):
    """A 3-D tensor and its first two strides, as one kernel argument. Each row is contiguous."""

    base: tl.tensor
    outer_stride: int
    stride: int


def rows(x: Tensor | None) -> Rows | None:
    return None if x is None else Rows(x, x.stride(0))


def stack(x: Tensor) -> Stack:
    return Stack(x, x.stride(0), x.stride(1))


@triton.constexpr_function
def dot_size(size: int) -> int:
    """Returns the smallest side of a `tl.dot` operand that holds `size` elements."""
    return max(16, triton.next_power_of_2(size))


@triton.jit
def find_tile(
    starts: tl.tensor, count: tl.tensor, tile: tl.tensor, SIZE: tl.constexpr, SPARE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns which of `count` sequences a tile belongs to, and its index within that sequence.

    Sequence b's tiles are numbered from `starts[b] // SIZE + SPARE * b`, which leaves room for
    `SPARE` partial ones. So the host can size a grid from totals alone, and no table is built.
    The caller drops a tile that lies past its sequence's end; its index is never negative if
    `starts[0]` is 0.
    """
    row = 0
    for first in range(1, count, 256):
        later = first + tl.arange(0, 256)
        first_tiles = tl.load(starts + later, later < count, 0) // SIZE + SPARE * later
        row += tl.sum(((later < count) & (first_tiles <= tile)).to(tl.int32))
    return row, tile - (tl.load(starts + row) // SIZE + SPARE * row)
