"""Picks the exact top k: finds the k-th rank a byte at a time, then lists the slots that reach it.

A *rank* is a score as an integer that sorts the same way. One program serves a token, and reads
only as many ranks as that token sees.
"""

import triton
import triton.language as tl
from torch import Tensor

from k3_kernels.indexer import Selection, Slots
from k3_kernels.mla.triton_pages import PER_STEP, Batch, find_token
from k3_kernels.triton_layout import Rows, rows

_BLOCK = tl.constexpr(2048)


def pick(
    out: Selection, ranks: Tensor, slots: Slots, page_size: int, batch: Batch, top_k: int
) -> None:
    _pick[(len(out.counts),)](
        **batch.arguments(),
        picked=out.slots,
        picked_stride=out.slots.stride(0),
        counts=out.counts,
        ranks=rows(ranks),
        page_step=slots.page_step,
        row_step=slots.row_step,
        TOP_K=top_k,
        PAGE=page_size,
        num_warps=8,
    )


@triton.jit
def _unsigned(ranks: tl.tensor, positions: tl.tensor, real: tl.tensor) -> tl.tensor:
    return tl.load(ranks + positions, real, -(2**31)).to(tl.int64) + 2**31


@triton.jit(do_not_specialize=["picked", "picked_stride", "counts", *PER_STEP])
def _pick(
    picked: tl.tensor,
    picked_stride: tl.int64,
    counts: tl.tensor,
    ranks: Rows,
    page_table: tl.tensor,
    table_stride: tl.int64,
    query_start: tl.tensor,
    lengths: tl.tensor,
    sequences: tl.int32,
    page_step: tl.int32,
    row_step: tl.int32,
    TOP_K: tl.constexpr,
    PAGE: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    row, seen = find_token(query_start, lengths, sequences, token)
    if seen <= 0:
        return
    tl.store(counts + token, tl.minimum(seen, TOP_K))
    own = ranks.base + token.to(tl.int64) * ranks.stride

    # `threshold` grows to the k-th rank. Of the ranks that match it so far, `wanted` are picked
    # and `spare` are not. A token that sees few has no ranks, and takes them all as 0.
    threshold, spare = tl.zeros([], tl.int64), 0
    if seen > TOP_K:
        wanted, digits = tl.full([], TOP_K, tl.int32), tl.arange(0, 256)
        for byte in range(4):
            shift = 24 - 8 * byte
            found = tl.zeros([256], tl.int32)
            for start in range(0, seen, _BLOCK):
                positions = start + tl.arange(0, _BLOCK)
                leading = _unsigned(own, positions, positions < seen) >> shift
                matches = (positions < seen) & (leading >> 8 == threshold)
                found += tl.histogram((leading & 255).to(tl.int32), 256, mask=matches)
            digit = tl.sum((tl.cumsum(found, 0, reverse=True) >= wanted).to(tl.int32)) - 1
            wanted -= tl.sum(tl.where(digits > digit, found, 0))
            spare = tl.sum(tl.where(digits == digit, found, 0)) - wanted
            threshold = threshold * 256 + digit

    listed = 0
    for start in range(0, seen, _BLOCK):
        positions = start + tl.arange(0, _BLOCK)
        rank = _unsigned(own, positions, (positions < seen) & (seen > TOP_K))
        tied = ((positions < seen) & (rank == threshold)).to(tl.int32)
        taken = (rank > threshold) | ((tied > 0) & (tl.cumsum(tied, 0) > spare))
        page = tl.load(page_table + row * table_stride + positions // PAGE, taken, 0)
        places = token * picked_stride + listed + tl.cumsum(taken.to(tl.int32), 0) - 1
        tl.store(picked + places, page * page_step + positions % PAGE * row_step, taken)
        spare -= tl.sum(tied)
        listed += tl.sum(taken.to(tl.int32))
