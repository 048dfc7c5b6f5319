"""Finds rows in the paged cache, and adds a step's tokens to it."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import next_power_of_2

from k3_kernels.mla.fp8 import as_stored
from k3_kernels.triton_layout import Rows, Stack, find_tile, rows, stack
from k3_kernels.triton_numerics import narrow
from k3_kernels.triton_runtime import current_gpu

# Kernel parameters whose value or alignment changes between steps, and must not cause a recompile.
PER_STEP = ["page_table", "table_stride", "query_start", "lengths", "sequences"]


class Batch(NamedTuple):
    """Some consecutive sequences of a step."""

    page_table: Tensor
    query_start: Tensor
    lengths: Tensor

    def rows(self, first: int, end: int) -> "Batch":
        starts = self.query_start[first : end + 1]
        return Batch(self.page_table[first:end], starts, self.lengths[first:end])

    def only(self, tokens: slice) -> "Batch":
        """Cuts the batch down to the given tokens, as if the step had no others."""
        starts = (self.query_start - tokens.start).clamp(0, tokens.stop - tokens.start)
        later = (self.query_start[1:] - tokens.stop).clamp(min=0)
        return Batch(self.page_table, starts, self.lengths - later)

    def arguments(self) -> dict[str, Any]:
        """Returns the kernel arguments that `PER_STEP` names."""
        sizes = {"table_stride": self.page_table.stride(0), "sequences": len(self.lengths)}
        return self._asdict() | sizes


def loadable(cached: Tensor) -> Tensor:
    """Views fp8 as bytes for a GPU older than Ada, and for the interpreter, which loses its NaN."""
    as_bytes = cached.dtype == torch.float8_e4m3fn and not current_gpu().converts_fp8
    return cached.view(torch.uint8) if as_bytes else cached


@triton.jit
def load_cached(pointers: tl.tensor, mask: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Loads values from `loadable` pages, and widens them exactly to the activations' dtype."""
    values = tl.load(pointers, mask, 0.0)
    if values.dtype == tl.uint8:
        # With a zero put in front of its exponent, a code is the fp16 of its value over 256.
        size, sign = values.to(tl.int32) & 0x7F, values.to(tl.int32) & 0x80
        bits = tl.where(size == 0x7F, 0x7E00, size << 7) | (sign << 8)
        values = narrow(bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256, dtype)
    return values.to(dtype)


@triton.jit
def locate(
    pages: Stack, table_row: tl.tensor, positions: tl.tensor, real: tl.tensor, PAGE: tl.constexpr
) -> tl.tensor:
    """Returns pointers to the cached rows at `positions`. The table is read only where `real`."""
    page = tl.load(table_row + positions // PAGE, real, 0).to(tl.int64)
    return pages.base + page * pages.outer_stride + (positions % PAGE).to(tl.int64) * pages.stride


@triton.jit
def find_token(
    query_start: tl.tensor, lengths: tl.tensor, sequences: tl.tensor, token: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Returns a token's sequence, and how many positions it sees with its own: 0 if padding."""
    row, _ = find_tile(query_start, sequences, token, 1, 0)
    later = tl.load(query_start + row + 1) - 1 - token
    return row.to(tl.int64), tl.where(later < 0, 0, tl.load(lengths + row) - later)


def append(pages: Tensor, latent: Tensor, batch: Batch) -> None:
    _append[(len(latent),)](
        **batch.arguments(),
        pages=stack(loadable(pages)),
        latent=rows(loadable(as_stored(latent, pages))),
        PAGE=pages.shape[1],
        WIDTH=latent.shape[1],
        num_warps=2,
    )


@triton.jit(do_not_specialize=PER_STEP)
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
) -> None:
    token = tl.program_id(0)
    columns = tl.arange(0, next_power_of_2(WIDTH))
    values = tl.load(latent.base + token.to(tl.int64) * latent.stride + columns, columns < WIDTH)
    row, seen = find_token(query_start, lengths, sequences, token)
    if seen > 0:
        cached = locate(pages, page_table + row * table_stride, seen - 1, seen > 0, PAGE)
        tl.store(cached + columns, values, columns < WIDTH)
