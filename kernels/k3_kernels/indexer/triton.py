"""Adds the new rows to the cache, then scores and picks. It has never run on a GPU."""

import torch
from torch import Tensor

from k3_kernels.indexer import Selection, Slots
from k3_kernels.indexer.triton_pick import pick
from k3_kernels.indexer.triton_rank import rank_keys
from k3_kernels.library import library_op
from k3_kernels.mla import MlaCache
from k3_kernels.mla.triton_pages import Batch, append
from k3_kernels.sequences import Prefills, Sequences

# 256 MiB. A step with more scores than this takes its tokens in several passes.
_MOST_SCORES = 1 << 26


def select(
    query: Tensor, weights: Tensor, rows: Tensor, cache: MlaCache, sequences: Sequences, top_k: int
) -> Selection:
    decoding = sequences.max_query_len <= 1
    # A captured decode step is replayed at any length that the table has room for.
    room = cache.page_table.shape[1] * cache.pages.shape[1]
    longest = max(room if decoding else sequences.max_length, 1)
    picked = rows.new_zeros(len(rows), min(top_k, longest), dtype=torch.int32)
    counts = rows.new_zeros(len(rows), dtype=torch.int32)
    batch = Batch(cache.page_table, sequences.query_start, sequences.lengths)
    bounds = None if decoding else list(sequences.bound_prefills(len(rows)))
    _launch(picked, counts, cache.pages, query, weights, rows, *batch, top_k, longest, bounds)
    return Selection(picked, counts)


def scratch_bytes(tokens: int, top_k: int) -> int:
    """Bounds what `select` takes, its result included, at any length."""
    return 4 * (_MOST_SCORES + tokens * (top_k + 16))


@library_op("triton_select", mutates=("picked", "counts", "pages"))
def _launch(
    picked: Tensor,
    counts: Tensor,
    pages: Tensor,
    query: Tensor,
    weights: Tensor,
    rows: Tensor,
    page_table: Tensor,
    query_start: Tensor,
    lengths: Tensor,
    top_k: int,
    longest: int,
    prefill_bounds: list[int] | None,
) -> None:
    if len(lengths) == 0 or len(rows) == 0:
        return
    whole = Batch(page_table, query_start, lengths)
    append(pages, rows, whole)
    slots, keys = Slots.of(pages), pages[..., -query.shape[2] :]

    def select_among(first: int, end: int, longest: int, decoding: bool) -> None:
        if first >= end:
            return
        step = min(max(_MOST_SCORES // longest, 1), end - first)
        ranks = picked.new_empty(step, -(-longest // 16) * 16)
        for start in range(first, end, step):
            part = slice(start, min(start + step, end))
            batch = whole if step == len(rows) else whole.only(part)
            if longest > top_k:
                rank_keys(ranks, query[part], weights[part], keys, batch, top_k, decoding)
            pick(Selection(picked[part], counts[part]), ranks, slots, pages.shape[1], batch, top_k)

    if prefill_bounds is None:
        select_among(0, len(rows), longest, decoding=True)
        return
    prefills = Prefills(*prefill_bounds)
    after = prefills.end_token
    select_among(0, prefills.first_token, longest, decoding=True)
    select_among(prefills.first_token, after, max(prefills.longest, 1), decoding=False)
    select_among(after, min(after + len(lengths) - prefills.end_row, len(rows)), longest, True)
