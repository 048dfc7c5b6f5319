"""How kernels find their data: strided tensors, and the tiles of a ragged batch.

Kernels widen an index to int64 before they multiply it by a stride.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor


class Rows(NamedTuple):
    """A tensor [rows, dense], as one kernel argument."""

    base: tl.tensor
    stride: int


class Stack(NamedTuple):
    """A tensor [outer, rows, dense], as one kernel argument."""

    base: tl.tensor
    outer_stride: int
    stride: int


def rows(x: Tensor) -> Rows:
    return Rows(x, x.stride(0))


def stack(x: Tensor) -> Stack:
    return Stack(x, x.stride(0), x.stride(1))


def dot_size(size: int) -> int:
    """The smallest side of a `tl.dot` operand that holds `size` elements."""
    return max(16, triton.next_power_of_2(size))


@triton.jit
def find_tile(
    starts: tl.tensor, count: tl.tensor, tile: tl.tensor, SIZE: tl.constexpr, SPARE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Which of `count` sequences a tile belongs to, and its place among that sequence's tiles.

    Sequence b's tiles are numbered from `starts[b] // SIZE + SPARE * b`, which leaves room for
    `SPARE` partial ones. So the host can size a grid from totals alone, and no table is built.
    The caller drops a tile that lies past its sequence's end; its place is never negative if
    `starts[0]` is 0.
    """
    row = 0
    for first in range(1, count, 256):
        later = first + tl.arange(0, 256)
        first_tiles = tl.load(starts + later, later < count, 0) // SIZE + SPARE * later
        row += tl.sum(((later < count) & (first_tiles <= tile)).to(tl.int32))
    return row, tile - (tl.load(starts + row) // SIZE + SPARE * row)
