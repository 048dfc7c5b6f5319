"""Scores the cached keys, and writes each score as its *rank*: an integer that sorts as it does."""

import triton
import triton.language as tl
from torch import Tensor

from k3_kernels.mla.triton_pages import PER_STEP, Batch, load_cached, loadable, locate
from k3_kernels.triton_layout import Rows, Stack, dot_size, find_tile, rows, stack
from k3_kernels.triton_numerics import INTERPRETED, dot
from k3_kernels.triton_runtime import current_gpu

_INFINITY_BITS = tl.constexpr(0x7F800000)


def rank_keys(
    ranks: Tensor,
    query: Tensor,
    weights: Tensor,
    keys: Tensor,
    batch: Batch,
    top_k: int,
    decoding: bool,
) -> None:
    """Fills `ranks[t, s]` for each s that t sees, if t sees more than `top_k`."""
    tokens, heads, size = query.shape
    gpu = current_gpu()
    tiles = gpu.tiles("indexer_decode" if decoding else "indexer_prefill", query.dtype)
    # In a prefill, the heads of several tokens make up the columns, and share a read of the keys.
    block_j = dot_size(heads)
    block_q = max(tiles["columns"] // block_j, 1)
    spare = int(block_q > 1)
    query_tiles = tokens // block_q + spare * len(batch.lengths)
    wanted = triton.cdiv(8 * gpu.processors, query_tiles)
    _rank_keys[(query_tiles, min(wanted, triton.cdiv(ranks.shape[1], 4 * tiles["keys"])))](
        **batch.arguments(),
        ranks=rows(ranks),
        query=stack(query),
        weights=rows(weights),
        keys=stack(loadable(keys)),
        TOP_K=top_k,
        PAGE=keys.shape[1],
        J=heads,
        D=size,
        SPARE=spare,
        BLOCK_Q=block_q,
        BLOCK_J=block_j,
        KEYS=tiles["keys"],
        num_warps=tiles["warps"],
        num_stages=tiles["stages"],
    )


@triton.jit
def _products(keys: tl.tensor, q: tl.tensor) -> tl.tensor:
    """Returns keys @ q, where equal keys tie. A GPU sums all rows in one order; NumPy does not."""
    if INTERPRETED:
        keys, q = keys.to(tl.float32).to(tl.float64), q.to(tl.float32).to(tl.float64)
        products = tl.dot(keys, q, out_dtype=tl.float64).to(tl.float32)
    else:
        products = dot(keys, q)
    return products


@triton.jit(do_not_specialize=PER_STEP)
def _rank_keys(
    ranks: Rows,
    query: Stack,
    weights: Rows,
    keys: Stack,
    page_table: tl.tensor,
    table_stride: tl.int64,
    query_start: tl.tensor,
    lengths: tl.tensor,
    sequences: tl.int32,
    TOP_K: tl.constexpr,
    PAGE: tl.constexpr,
    J: tl.constexpr,
    D: tl.constexpr,
    SPARE: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_J: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    row, tile = find_tile(query_start, sequences, tl.program_id(0), BLOCK_Q, SPARE)
    first, end = tl.load(query_start + row) + tile * BLOCK_Q, tl.load(query_start + row + 1)
    seen = tl.load(lengths + row) - tl.maximum(end - first - BLOCK_Q, 0)  # by the tile's last token
    if (first >= end) | (seen <= TOP_K):
        return

    columns, dims = tl.arange(0, BLOCK_Q * BLOCK_J)[None, :], tl.arange(0, dot_size(D))
    token, head = (first + columns // BLOCK_J).to(tl.int64), (columns % BLOCK_J).to(tl.int64)
    used = (token < end) & (head < J)
    heads = query.base + token * query.outer_stride + head * query.stride
    q = tl.load(heads + dims[:, None], used & (dims[:, None] < D), 0.0)
    w = tl.load(weights.base + token * weights.stride + head, used, 0.0).to(tl.float32)
    tokens = (first + tl.arange(0, BLOCK_Q)[None, :]).to(tl.int64)

    table_row = page_table + row.to(tl.int64) * table_stride
    for start in range(tl.program_id(1) * KEYS, seen, tl.num_programs(1) * KEYS):
        positions = start + tl.arange(0, KEYS)[:, None]
        real = positions < seen
        cached = locate(keys, table_row, positions, real, PAGE)
        k = load_cached(cached + dims[None, :], real & (dims[None, :] < D), q.dtype)
        products = _products(k, q)
        terms = tl.where(products < 0, 0.0, products) * w  # `maximum` would drop a NaN
        scores = tl.sum(tl.reshape(terms, [KEYS, BLOCK_Q, BLOCK_J]), 2)
        size = tl.minimum(scores.to(tl.int32, bitcast=True) & 0x7FFFFFFF, _INFINITY_BITS)
        pointers = ranks.base + tokens * ranks.stride + positions
        tl.store(pointers, tl.where(scores < 0, -size, size), real & (tokens < end))
