"""Runs MLA for few new tokens, with all heads attending to the cached latents themselves.

`kv_b` is folded into the query and the output (weight absorption), so a cached row is read once for
a block of heads. A token's context is cut into *splits*, one for each program, whose results are
then merged. The grid depends on the batch's shape only, and each program finds its split from the
true length, so a captured graph serves any length.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from k3_kernels.mla.triton_pages import PER_STEP, Batch, find_token, load_cached, loadable, locate
from k3_kernels.mla.triton_project import project_heads
from k3_kernels.triton_layout import Stack, dot_size, stack
from k3_kernels.triton_numerics import dot, narrow, store
from k3_kernels.triton_runtime import current_gpu

# A shorter split would write nearly as many bytes of partial results as it reads.
_SHORTEST_SPLIT = tl.constexpr(256)
# Even a batch that fills the GPU is split a little, as one context may be far longer than the rest.
_SPLITS_WHEN_FULL = 4
# The columns that one program merges, and the splits that it reads at a time.
_MERGE_COLUMNS, _MERGE_SPLITS = tl.constexpr(128), tl.constexpr(32)


def attend_folded(
    out: Tensor, query: Tensor, kv_b: Tensor, gate: Tensor | None, pages: Tensor, batch: Batch
) -> None:
    gpu = current_gpu()
    tokens, heads, query_size = query.shape
    rank, (_, page_size, width) = kv_b.shape[-1], pages.shape
    nope = query_size - (width - rank)
    tiles = gpu.tiles("mla_split_many_heads" if heads > 16 else "mla_split_few_heads", query.dtype)
    block_h, block_t = tiles["heads"], tiles["keys"]
    if pages.element_size() == 1 and block_h > 16:  # fp8 is widened in registers, which would spill
        block_t = min(block_t, 32)
    head_blocks = triton.cdiv(heads, block_h)
    longest = batch.page_table.shape[1] * page_size
    # The large tiles fill a processor's shared memory. Two programs with small ones share it.
    resident = gpu.processors * tiles["resident"]
    programs = tokens * head_blocks
    splits = max(resident // programs, _SPLITS_WHEN_FULL if programs <= 4 * resident else 1)
    splits = min(splits, triton.cdiv(longest, _SHORTEST_SPLIT.value))

    folded = query.new_empty(tokens, heads, rank)
    partials = query.new_empty(tokens, heads, splits, rank, dtype=torch.float32)
    log_masses = query.new_empty(tokens, heads, splits, dtype=torch.float32)
    project_heads(folded, query[..., :nope], kv_b[:, :nope])
    shared = {"partials": partials, "log_masses": log_masses, "H": heads, "L": rank}
    _attend_split[(programs, splits)](
        **shared,
        **batch.arguments(),
        folded=folded,
        rope_query=stack(query[..., nope:]),
        pages=stack(loadable(pages)),
        SCALE=query_size**-0.5 * math.log2(math.e),
        PAGE=page_size,
        R=width - rank,
        BLOCK_H=block_h,
        STRIP=min(dot_size(rank), tiles["strip"]),
        BLOCK_T=block_t,
        num_warps=tiles["warps"],
        # One stage looks up the pages, so it takes three to keep a tile in flight.
        num_stages=tiles["stages"],
    )
    attended = folded  # whose queries are no longer needed
    _merge_splits[(tokens, heads, triton.cdiv(rank, _MERGE_COLUMNS.value))](
        **shared,
        attended=attended,
        query_start=batch.query_start,
        lengths=batch.lengths,
        sequences=len(batch.lengths),
        splits=splits,
        BLOCK_T=block_t,
    )
    project_heads(out, attended, kv_b[:, nope:].mT, gate)


@triton.jit
def _split_size(seen: tl.tensor, splits: tl.tensor, BLOCK_T: tl.constexpr) -> tl.tensor:
    return tl.maximum(tl.cdiv(seen, splits * BLOCK_T) * BLOCK_T, _SHORTEST_SPLIT)


@triton.jit(do_not_specialize=PER_STEP)
def _attend_split(
    partials: tl.tensor,
    log_masses: tl.tensor,
    folded: tl.tensor,
    rope_query: Stack,
    pages: Stack,
    page_table: tl.tensor,
    table_stride: tl.int64,
    query_start: tl.tensor,
    lengths: tl.tensor,
    sequences: tl.int32,
    SCALE: tl.constexpr,
    PAGE: tl.constexpr,
    H: tl.constexpr,
    L: tl.constexpr,
    R: tl.constexpr,
    BLOCK_H: tl.constexpr,
    STRIP: tl.constexpr,
    BLOCK_T: tl.constexpr,
) -> None:
    """Attends a block of one token's heads to one split of its context.

    Heads are the columns of every product: tensor cores want 64 rows, and at TP=8 there are 12.
    """
    HEAD_BLOCKS: tl.constexpr = (H + BLOCK_H - 1) // BLOCK_H
    token, split, splits = tl.program_id(0) // HEAD_BLOCKS, tl.program_id(1), tl.num_programs(1)
    row, seen = find_token(query_start, lengths, sequences, token)
    size = _split_size(seen, splits, BLOCK_T)
    end = tl.minimum((split + 1) * size, seen)
    if split * size >= end:
        return

    token = token.to(tl.int64)
    heads = tl.program_id(0) % HEAD_BLOCKS * BLOCK_H + tl.arange(0, BLOCK_H)[None, :]
    ranks, ropes = tl.arange(0, STRIP), tl.arange(0, dot_size(R))
    # The latent is held as a tuple of strips. In one wide tile, each thread would have a few
    # columns of most rows, and so look up most rows' pages.
    STRIPS: tl.constexpr = (L + STRIP - 1) // STRIP
    q_c, attended = (), ()  # type: tuple[tl.tensor, ...], tuple[tl.tensor, ...]
    for strip in tl.static_range(STRIPS):
        wanted = (strip * STRIP + ranks[:, None] < L) & (heads < H)
        pointers = folded + (token * H + heads) * L + strip * STRIP + ranks[:, None]
        q_c += (tl.load(pointers, wanted, 0.0),)
        attended += (tl.zeros([STRIP, BLOCK_H], tl.float32),)
    rope_rows = rope_query.base + token * rope_query.outer_stride
    rope_rows += heads.to(tl.int64) * rope_query.stride
    q_r = tl.load(rope_rows + ropes[:, None], (ropes[:, None] < R) & (heads < H), 0.0)

    peak = tl.full([1, BLOCK_H], -float("inf"), tl.float32)
    masses = tl.zeros([BLOCK_T, BLOCK_H], tl.float32)
    for first in range(split * size, end, BLOCK_T):
        positions = first + tl.arange(0, BLOCK_T)[:, None]
        real = positions < end
        cached = locate(pages, page_table + row * table_stride, positions, real, PAGE)
        r = load_cached(cached + L + ropes[None, :], real & (ropes[None, :] < R), q_r.dtype)
        scores = dot(r, q_r)
        c = ()  # type: tuple[tl.tensor, ...]
        for strip in tl.static_range(STRIPS):
            columns = strip * STRIP + ranks[None, :]
            c += (load_cached(cached + columns, real & (columns < L), q_r.dtype),)
            scores = dot(c[strip], q_c[strip], scores)

        scores = tl.where(real, scores * SCALE, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 0, keep_dims=True))
        kept, weights = tl.exp2(peak - new_peak), tl.exp2(scores - new_peak)
        masses, peak = masses * kept + weights, new_peak
        rounded = narrow(weights, q_r.dtype)
        updated = ()  # type: tuple[tl.tensor, ...]
        for strip in tl.static_range(STRIPS):
            updated += (dot(tl.trans(c[strip]), rounded, attended[strip] * kept),)
        attended = updated

    mass = tl.sum(masses, 0, keep_dims=True)
    places = (token * H + heads) * splits + split
    for strip in tl.static_range(STRIPS):
        outputs = strip * STRIP + ranks[:, None]
        wanted = (outputs < L) & (heads < H)
        tl.store(partials + places * L + outputs, attended[strip] * (1 / mass), wanted)
    tl.store(log_masses + places, peak + tl.log2(mass), heads < H)


@triton.jit(do_not_specialize=["query_start", "lengths", "sequences", "splits"])
def _merge_splits(
    attended: tl.tensor,
    partials: tl.tensor,
    log_masses: tl.tensor,
    query_start: tl.tensor,
    lengths: tl.tensor,
    sequences: tl.int32,
    splits: tl.int32,
    H: tl.constexpr,
    L: tl.constexpr,
    BLOCK_T: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    _row, seen = find_token(query_start, lengths, sequences, token)
    if seen <= 0:
        return
    used = tl.cdiv(seen, _split_size(seen, splits, BLOCK_T))
    place = token.to(tl.int64) * H + tl.program_id(1)
    ranks = tl.program_id(2) * _MERGE_COLUMNS + tl.arange(0, _MERGE_COLUMNS)

    peak, mass = -float("inf"), 0.0
    total = tl.zeros([_MERGE_COLUMNS], tl.float32)
    for first in range(0, used, _MERGE_SPLITS):
        split = first + tl.arange(0, _MERGE_SPLITS)
        places, real = place * splits + split, split < used
        scores = tl.load(log_masses + places, real, -float("inf"))
        pointers = partials + places[:, None] * L + ranks[None, :]
        values = tl.load(pointers, real[:, None] & (ranks[None, :] < L), 0.0)
        new_peak = tl.maximum(peak, tl.max(scores))
        kept, weights = tl.exp2(peak - new_peak), tl.exp2(scores - new_peak)
        total = total * kept + tl.sum(weights[:, None] * values, 0)
        mass = mass * kept + tl.sum(weights)
        peak = new_peak
    store(attended + place * L + ranks, total / mass, ranks < L)
