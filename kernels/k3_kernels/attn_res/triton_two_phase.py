"""One read of the bank serves a group of sites.

A query is a weight and a bank entry never changes, so one matrix product scores an entry for every
later site. With the scores known, the bank's share of a site is a weighted sum that needs no
reduction along the row:

1. The group's first site streams the bank once, and writes each member's softmax mix of the bank
   alone, its *blend*.
2. Each member merges its blend with the running sum, as two terms of an online softmax.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from k3_kernels.attn_res.triton_site import advance_sum, score, store_normed
from k3_kernels.library import library_op
from k3_kernels.triton_layout import Rows, Stack, rows, stack
from k3_kernels.triton_numerics import dot, narrow, store
from k3_kernels.triton_runtime import current_gpu


@library_op("triton_attn_res_score", mutates=("scores",))
def score_entries(scores: Tensor, entries: Tensor, queries: Tensor, eps: float) -> None:
    """Fill scores [T, S, n] from entries [T, n, D] and queries [S, D]."""
    tokens, count, width = entries.shape
    block = 64 if entries.dtype == torch.bfloat16 else 32
    tiles = triton.cdiv(tokens, block) * triton.cdiv(len(queries), block)
    _score_entries[(tiles, count)](
        scores,
        scores.stride(0),
        scores.stride(1),
        stack(entries),
        rows(queries),
        tokens,
        len(queries),
        eps,
        width,
        block,
        num_stages=3 if current_gpu().is_roomy else 2,
    )


@triton.jit(do_not_specialize=["scores", "tokens", "sites"])
def _score_entries(
    scores: tl.tensor,
    token_stride: tl.int64,
    site_stride: tl.int64,
    entries: Stack,
    queries: Rows,
    tokens: tl.int32,
    sites: tl.int32,
    eps: tl.float32,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # Neighbouring programs share their tokens, so the entry comes from memory once.
    tile, site_tiles = tl.program_id(0).to(tl.int64), tl.cdiv(sites, BLOCK)
    token = (tile // site_tiles * BLOCK + tl.arange(0, BLOCK))[:, None]
    site = (tile % site_tiles * BLOCK + tl.arange(0, BLOCK))[None, :]
    entry = tl.program_id(1).to(tl.int64)
    entry_rows = entries.base + token * entries.outer_stride + entry * entries.stride
    query_rows = queries.base + site * queries.stride

    products = tl.zeros([BLOCK, BLOCK], tl.float32)
    squares = tl.zeros([BLOCK, BLOCK], tl.float32)
    for first in range(0, WIDTH, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        inside = columns < WIDTH
        values = tl.load(entry_rows + columns[None, :], (token < tokens) & inside[None, :], 0.0)
        query = tl.load(query_rows + columns[:, None], (site < sites) & inside[:, None], 0.0)
        leading = narrow(query, values.dtype)
        products = dot(values, leading, products)
        if values.dtype != tl.float32:
            # The softmax magnifies a score's error, so the bits that bf16 drops count too.
            products = dot(values, narrow(query - leading.to(tl.float32), values.dtype), products)
        squares += values.to(tl.float32) * values.to(tl.float32)

    products *= tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / WIDTH + eps)
    places = scores + token * token_stride + site * site_stride + entry
    tl.store(places, products, (token < tokens) & (site < sites))


@library_op("triton_attn_res_merge", mutates=("out", "running_sum", "bank", "blends"))
def mix_from_blend(
    out: Tensor,
    running_sum: Tensor,
    bank: Tensor,
    delta: Tensor | None,
    query: Tensor,
    norm_weight: Tensor,
    banked: int,
    appends: bool,
    eps: float,
    blends: Tensor,
    scores: Tensor,
    member: int,
    members: int,
) -> None:
    """`scores` starts at this site. Member m > 0 of the group has `blends[:, m - 1]`."""
    gpu = current_gpu()
    tokens, width = running_sum.shape
    block = triton.next_power_of_2(width)
    warps = gpu.warps(block, per_thread=32)
    entries = max(8, triton.next_power_of_2(banked))
    _mix_from_blend[(tokens,)](
        out,
        rows(running_sum),
        stack(bank),
        stack(blends),
        scores,
        scores.stride(0),
        scores.stride(1),
        None if delta is None else rows(delta),
        query,
        norm_weight,
        member,
        members,
        banked,
        int(appends),
        eps,
        LEADS=member == 0,
        WIDTH=width,
        BLOCK=block,
        ENTRIES=entries,
        STRIP=min(block, max(64 * warps * gpu.warp_size // entries, 1)),
        num_warps=warps,
    )


@triton.jit(do_not_specialize=["scores", "member", "members", "banked", "appends"])
def _mix_from_blend(
    out: tl.tensor,
    running_sum: Rows,
    bank: Stack,
    blends: Stack,
    scores: tl.tensor,
    token_stride: tl.int64,
    site_stride: tl.int64,
    delta: Rows,
    query: tl.tensor,
    norm_weight: tl.tensor,
    member: tl.int32,
    members: tl.int32,
    banked: tl.int32,
    appends: tl.int32,
    eps: tl.float32,
    LEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ENTRIES: tl.constexpr,
    STRIP: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    out += token * WIDTH
    scores += token * token_stride
    token_blends = blends.base + token * blends.outer_stride
    entries = tl.arange(0, ENTRIES)[:, None]

    if LEADS:
        # The leader parks its own blend in its output row, and has it back from the cache.
        blend_row = out
        token_bank = bank.base + token * bank.outer_stride + entries.to(tl.int64) * bank.stride
        for first in range(0, WIDTH, STRIP):
            strip = first + tl.arange(0, STRIP)[None, :]
            present = (entries < banked) & (strip < WIDTH)
            sources = tl.load(token_bank + strip, present, 0.0, eviction_policy="evict_first")
            sources = sources.to(tl.float32)
            for other in range(members):
                shares, _ = _softmax(scores + other * site_stride, entries, banked)
                blended = tl.sum(shares * sources, 0, keep_dims=True)
                if other == 0:
                    store(out + strip, blended, strip < WIDTH)
                else:
                    row = token_blends + (other - 1) * blends.stride
                    store(row + strip, blended, strip < WIDTH)
        tl.debug_barrier()
    else:
        blend_row = token_blends + (member - 1) * blends.stride

    columns = tl.arange(0, BLOCK)[None, :]
    inside = columns < WIDTH
    blend = tl.load(blend_row + columns, inside, 0.0, eviction_policy="evict_first")
    _, bank_score = _softmax(scores, entries, banked)
    total = advance_sum(running_sum, delta, bank, token, banked, appends, columns, inside)
    lead = score(total, tl.load(query + columns, inside, 0.0), eps, WIDTH) - bank_score
    mixed = tl.sigmoid(lead) * total + tl.sigmoid(-lead) * blend.to(tl.float32)
    store_normed(out, mixed, norm_weight, eps, columns, WIDTH)


@triton.jit
def _softmax(
    site_scores: tl.tensor, entries: tl.tensor, banked: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Each entry's share of a site's blend, and the one score that stands for them all."""
    scores = tl.load(site_scores + entries, entries < banked, -float("inf"))
    peak = tl.max(scores, 0, keep_dims=True)
    weights = tl.exp(scores - peak)
    mass = tl.sum(weights, 0, keep_dims=True)
    return weights * (1 / mass), peak + tl.log(mass)
