"""Addresses in the paged cache, and the launch that adds a step's tokens to it."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from k3_kernels.triton_layout import Rows, Stack, find_tile, rows, stack


class Batch(NamedTuple):
    """Some consecutive sequences of a step."""

    page_table: Tensor
    query_start: Tensor
    lengths: Tensor

    def arguments(self) -> tuple[Tensor, int, Tensor, Tensor, int]:
        """For the kernel parameters that `BATCH` names."""
        table = self.page_table
        return table, table.stride(0), self.query_start, self.lengths, len(self.lengths)


# These change from step to step, in value or in alignment, and must not cause a recompile.
BATCH = ["page_table", "table_stride", "query_start", "lengths", "sequences"]


@triton.jit
def locate(
    pages: Stack, table_row: tl.tensor, positions: tl.tensor, real: tl.tensor, PAGE: tl.constexpr
) -> tl.tensor:
    """Pointers to the cached rows at `positions`. The table is read only where `real`."""
    page = tl.load(table_row + positions // PAGE, real, 0).to(tl.int64)
    return pages.base + page * pages.outer_stride + (positions % PAGE).to(tl.int64) * pages.stride


@triton.jit
def find_token(
    query_start: tl.tensor, lengths: tl.tensor, sequences: tl.tensor, token: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A token's sequence, and how many positions it sees, itself included: none if padding."""
    row, _ = find_tile(query_start, sequences, token, 1, 0)
    later = tl.load(query_start + row + 1) - 1 - token
    return row.to(tl.int64), tl.where(later < 0, 0, tl.load(lengths + row) - later)


def append(pages: Tensor, latent: Tensor, batch: Batch) -> None:
    tokens, width = latent.shape
    block = triton.next_power_of_2(width)
    _append[(tokens,)](
        stack(pages), rows(latent), *batch.arguments(), pages.shape[1], width, block, num_warps=2
    )


@triton.jit(do_not_specialize=BATCH)
def _append(
    pages: Stack,
    latent: Rows,
    page_table: tl.tensor,
    table_stride: tl.int64,
    query_start: tl.tensor,
    lengths: tl.tensor,
    sequences: tl.int32,
    PAGE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    columns = tl.arange(0, BLOCK)
    values = tl.load(latent.base + token.to(tl.int64) * latent.stride + columns, columns < WIDTH)
    row, seen = find_token(query_start, lengths, sequences, token)
    if seen > 0:
        cached = locate(pages, page_table + row * table_stride, seen - 1, seen > 0, PAGE)
        tl.store(cached + columns, values, columns < WIDTH)
