"""Runs MLA for many new tokens, by expanding each cached row to a key and a value for each head.

At K3's sizes a query and key then cost 320 multiplications a head, against 1,088 folded. The
contexts are laid end to end, and expanded one window at a time to bound the memory. A query whose
context crosses windows carries its partial softmax from one to the next.
"""

import math

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from k3_kernels.mla.triton_flash import attend_window
from k3_kernels.mla.triton_pages import PER_STEP, Batch, load_cached, loadable, locate
from k3_kernels.triton_layout import Stack, dot_size, find_tile, rows, stack
from k3_kernels.triton_numerics import dot, narrow, store
from k3_kernels.triton_runtime import current_gpu

# The most that a window's keys and values take: 10,880 positions of K3's 96 heads in bf16.
WINDOW_BYTES = 512 * 2**20


def attend_expanded(
    out: Tensor,
    query: Tensor,
    kv_b: Tensor,
    gate: Tensor | None,
    pages: Tensor,
    batch: Batch,
    total_length: int,
) -> None:
    tokens, heads, query_size = query.shape
    _, expanded_size, rank = kv_b.shape
    rope, value_size = pages.shape[-1] - rank, out.shape[-1]
    sequences, gpu = len(batch.lengths), current_gpu()
    expand, flash = gpu.tiles("mla_expand", query.dtype), gpu.tiles("mla_flash", query.dtype)
    block = expand["context"]  # positions that one program expands; a context starts on a multiple

    real_lengths = batch.lengths * (batch.query_start.diff() > 0)
    context_start = F.pad(real_lengths.cumsum(0), (1, 0))
    # The host knows only a bound on the contexts. Windows past their true end return at once.
    all_tiles = total_length // block + sequences
    tile_bytes = block * (heads * expanded_size + rope) * query.element_size()
    window_tiles = min(all_tiles, max(WINDOW_BYTES // tile_bytes, 1))
    window = window_tiles * block
    expanded = query.new_empty(heads, window, expanded_size)
    rope_keys = query.new_empty(window, rope)
    carried_tokens = tokens if window_tiles < all_tiles else 1
    carried = query.new_empty(carried_tokens, heads, value_size, dtype=torch.float32)
    carried_log_mass = query.new_empty(carried_tokens, heads, dtype=torch.float32)
    buffers = {"expanded": expanded, "rope_keys": rope_keys, "context_start": context_start}
    shared = {**buffers, "window": window, "H": heads, "R": rope}

    for first_tile in range(0, all_tiles, window_tiles):
        _expand_window[(window_tiles * heads * triton.cdiv(expanded_size, block),)](
            **shared,
            first_tile=first_tile,
            **batch.arguments(),
            kv_b=stack(kv_b),
            pages=stack(loadable(pages)),
            PAGE=pages.shape[1],
            E=expanded_size,
            L=rank,
            BLOCK=block,
            BLOCK_L=expand["ranks"],
            num_warps=expand["warps"],
            num_stages=expand["stages"],
        )
        attend_window[(tokens // flash["queries"] + sequences, heads)](
            **shared,
            first_tile=first_tile,
            out=out,
            carried=carried,
            carried_log_mass=carried_log_mass,
            query=stack(query),
            gate=rows(gate),
            query_start=batch.query_start,
            sequences=sequences,
            SCALE=query_size**-0.5 * math.log2(math.e),
            N=query_size - rope,
            V=value_size,
            CONTEXT_TILE=block,
            QUERIES=flash["queries"],
            KEYS=flash["keys"],
            num_warps=flash["warps"],
            num_stages=flash["stages"],
        )


@triton.jit(do_not_specialize=[*PER_STEP, "first_tile", "window"])
def _expand_window(
    expanded: tl.tensor,
    rope_keys: tl.tensor,
    kv_b: Stack,
    pages: Stack,
    page_table: tl.tensor,
    table_stride: tl.int64,
    query_start: tl.tensor,
    lengths: tl.tensor,
    sequences: tl.int32,
    context_start: tl.tensor,
    first_tile: tl.int32,
    window: tl.int32,
    PAGE: tl.constexpr,
    H: tl.constexpr,
    E: tl.constexpr,
    L: tl.constexpr,
    R: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_L: tl.constexpr,
) -> None:
    """Expands one tile. Rows past its sequence's end are zeros, so attention may load them."""
    PARTS: tl.constexpr = (E + BLOCK - 1) // BLOCK
    tile, column = tl.program_id(0) // (H * PARTS), tl.program_id(0) % (H * PARTS)
    row, place = find_tile(context_start, sequences, first_tile + tile, BLOCK, 1)
    length = tl.load(context_start + row + 1) - tl.load(context_start + row)
    if place * BLOCK >= length:
        return

    positions = place.to(tl.int32) * BLOCK + tl.arange(0, BLOCK)[:, None]
    real = positions < length
    cached = locate(pages, page_table + row.to(tl.int64) * table_stride, positions, real, PAGE)
    head = (column // PARTS).to(tl.int64)
    outputs = column % PARTS * BLOCK + tl.arange(0, BLOCK)[None, :]
    weights = kv_b.base + head * kv_b.outer_stride + outputs * kv_b.stride

    dtype: tl.constexpr = expanded.dtype.element_ty
    total = tl.zeros([BLOCK, BLOCK], tl.float32)
    for first in range(0, L, BLOCK_L):
        ranks = first + tl.arange(0, BLOCK_L)
        c = load_cached(cached + ranks[None, :], real & (ranks[None, :] < L), dtype)
        weight = tl.load(weights + ranks[:, None], (ranks[:, None] < L) & (outputs < E), 0.0)
        total = dot(c, narrow(weight, c.dtype), total)

    places = tile.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    store(expanded + (head * window + places) * E + outputs, total, outputs < E)
    if column == 0:
        ropes = tl.arange(0, dot_size(R))[None, :]
        r = load_cached(cached + L + ropes, real & (ropes < R), dtype)
        tl.store(rope_keys + places * R + ropes, r, ropes < R)
