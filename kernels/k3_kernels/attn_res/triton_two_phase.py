"""Serves a group of sites from one read of the bank.

A query is a weight and a bank entry never changes, so one matrix product scores an entry for every
later site. With the scores known, the bank's part in a site is a weighted sum that needs no
reduction along the row:

1. The group's first site streams the bank once, and writes each member's softmax mix of the bank
   alone, its *blend*.
2. Each member merges its blend with the running sum, as two terms of an online softmax.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton import next_power_of_2

from k3_kernels.attn_res.triton_site import Site, advance_sum, score, store_normed
from k3_kernels.library import library_op
from k3_kernels.triton_layout import Rows, Stack, rows, stack
from k3_kernels.triton_numerics import dot, narrow, store
from k3_kernels.triton_runtime import current_gpu


@library_op("triton_attn_res_score", mutates=("scores",))
def score_entries(scores: Tensor, entries: Tensor, queries: Tensor, eps: float) -> None:
    """Fills scores [T, S, n] from entries [T, n, D] and queries [S, D]."""
    tokens, count, width = entries.shape
    tiles = current_gpu().tiles("attn_res_score", entries.dtype)
    block = tiles["block"]
    _score_entries[(triton.cdiv(tokens, block) * triton.cdiv(len(queries), block), count)](
        scores=scores,
        token_stride=scores.stride(0),
        site_stride=scores.stride(1),
        entries=stack(entries),
        queries=rows(queries),
        tokens=tokens,
        sites=len(queries),
        eps=eps,
        WIDTH=width,
        BLOCK=block,
        num_warps=tiles["warps"],
        num_stages=tiles["stages"],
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
        rounded = narrow(query, values.dtype)
        products = dot(values, rounded, products)
        if values.dtype != tl.float32:
            # The softmax magnifies a score's error, so the bits that bf16 drops count too.
            products = dot(values, narrow(query - rounded.to(tl.float32), values.dtype), products)
        squares += values.to(tl.float32) * values.to(tl.float32)

    products *= tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / WIDTH + eps)
    places = scores + token * token_stride + site * site_stride + entry
    tl.store(places, products, (token < tokens) & (site < sites))


def mix_from_blend(
    site: Site,
    banked: int,
    appends: bool,
    blends: Tensor,
    scores: Tensor,
    member: int,
    members: int,
) -> None:
    """Runs one of the `members` sites of a group.

    `scores` starts at this site. Member m > 0 of the group has its blend in `blends[:, m - 1]`.
    """
    gpu = current_gpu()
    tokens, width = site.out.shape
    block = next_power_of_2(width)
    tiles = gpu.tiles("attn_res_blend", site.out.dtype)
    warps = gpu.warps(block, tiles["per_thread"])
    entries = max(8, next_power_of_2(banked))
    _mix_from_blend[(tokens,)](
        site=site,
        blends=stack(blends),
        scores=scores,
        token_stride=scores.stride(0),
        site_stride=scores.stride(1),
        member=member,
        members=members,
        banked=banked,
        appends=int(appends),
        IS_FIRST=member == 0,
        WIDTH=width,
        ENTRIES=entries,
        STRIP=min(block, max(tiles["strip_per_thread"] * warps * gpu.warp_size // entries, 1)),
        num_warps=warps,
    )


@triton.jit(do_not_specialize=["scores", "member", "members", "banked", "appends"])
def _mix_from_blend(
    site: Site,
    blends: Stack,
    scores: tl.tensor,
    token_stride: tl.int64,
    site_stride: tl.int64,
    member: tl.int32,
    members: tl.int32,
    banked: tl.int32,
    appends: tl.int32,
    IS_FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    ENTRIES: tl.constexpr,
    STRIP: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    out, bank = site.out + token * WIDTH, site.bank
    scores += token * token_stride
    token_blends = blends.base + token * blends.outer_stride
    entries = tl.arange(0, ENTRIES)[:, None]

    if IS_FIRST:
        # The first site keeps its own blend in its output row, which is still in cache below.
        blend_row = out
        token_bank = bank.base + token * bank.outer_stride + entries.to(tl.int64) * bank.stride
        for first in range(0, WIDTH, STRIP):
            strip = first + tl.arange(0, STRIP)[None, :]
            present = (entries < banked) & (strip < WIDTH)
            sources = tl.load(token_bank + strip, present, 0.0, eviction_policy="evict_first")
            sources = sources.to(tl.float32)
            for other in range(members):
                weights, _ = _softmax(scores + other * site_stride, entries, banked)
                blended = tl.sum(weights * sources, 0, keep_dims=True)
                if other == 0:
                    store(out + strip, blended, strip < WIDTH)
                else:
                    row = token_blends + (other - 1) * blends.stride
                    store(row + strip, blended, strip < WIDTH)
        tl.debug_barrier()
    else:
        blend_row = token_blends + (member - 1) * blends.stride

    columns = tl.arange(0, next_power_of_2(WIDTH))[None, :]
    inside = columns < WIDTH
    blend = tl.load(blend_row + columns, inside, 0.0, eviction_policy="evict_first")
    _, bank_score = _softmax(scores, entries, banked)
    total = advance_sum(site, token, banked, appends, columns, inside)
    margin = score(total, tl.load(site.query + columns, inside, 0.0), site.eps, WIDTH) - bank_score
    mixed = tl.sigmoid(margin) * total + tl.sigmoid(-margin) * blend.to(tl.float32)
    store_normed(site, token, mixed, columns, WIDTH)


@triton.jit
def _softmax(
    site_scores: tl.tensor, entries: tl.tensor, banked: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Returns each entry's weight in a site's blend, and the log-sum-exp of their scores."""
    scores = tl.load(site_scores + entries, entries < banked, -float("inf"))
    peak = tl.max(scores, 0, keep_dims=True)
    weights = tl.exp(scores - peak)
    mass = tl.sum(weights, 0, keep_dims=True)
    return weights * (1 / mass), peak + tl.log(mass)
