"""Scores tiles with the CPU's matrix product. Scratch memory does not grow with the batch."""

import torch
from torch import Tensor

from k3_kernels.cpu_runtime import launch
from k3_kernels.indexer import Selection, Slots
from k3_kernels.linear.cpu import linear
from k3_kernels.mla import MlaCache
from k3_kernels.mla.fp8 import as_stored
from k3_kernels.sequences import Sequences

# Queries that share one read of the keys, and the scores that they may hold between them.
_MOST_QUERIES, _MOST_SCORES = 16, 1 << 22
# A tile's products are summed over heads while they are still in the processor's cache.
_TILE_PRODUCTS = 1 << 18


def select(
    query: Tensor, weights: Tensor, rows: Tensor, cache: MlaCache, sequences: Sequences, top_k: int
) -> Selection:
    slots, page_size = Slots.of(cache.pages), cache.pages.shape[1]
    keys, spans = slots.rows[:, 0, -query.shape[2] :], list(sequences.spans())
    longest = max((past + tokens.stop - tokens.start for _, tokens, past in spans), default=1)
    picked = torch.zeros(len(rows), min(top_k, longest), dtype=torch.int32)
    counts = torch.zeros(len(rows), dtype=torch.int32)

    rows = as_stored(rows, cache.pages)
    for row, tokens, past in spans:
        positions = torch.arange(past, past + tokens.stop - tokens.start)
        slots.rows[slots.at(cache.page_table[row], positions, page_size), 0] = rows[tokens]
        counts[tokens] = (positions + 1).clamp(max=top_k)

    for row, tokens, past in spans:
        length = past + tokens.stop - tokens.start
        places = slots.at(cache.page_table[row], torch.arange(length), page_size).int()
        # The tokens before this one see no more than they may pick.
        sparse = min(tokens.start + max(top_k - past, 0), tokens.stop)
        everything = places[:top_k].expand(sparse - tokens.start, -1)
        picked[tokens.start : sparse, : everything.shape[1]] = everything.tril(past)

        step = min(max(_MOST_SCORES // length, 1), _MOST_QUERIES)
        for start in range(sparse, tokens.stop, step):
            part = slice(start, min(start + step, tokens.stop))
            visible = places[: past + part.stop - tokens.start]
            scores = _scores(query[part], weights[part], keys, visible)
            picked[part] = visible[_best(scores, top_k)]
    return Selection(picked, counts)


def _scores(query: Tensor, weights: Tensor, keys: Tensor, places: Tensor) -> Tensor:
    tokens, heads, _ = query.shape
    query, weights = query.flatten(0, 1), weights.float()[:, :, None]
    scores = torch.empty(tokens, len(places), dtype=torch.float32)
    step = max(_TILE_PRODUCTS // len(query), 1)
    for start in range(0, len(places), step):
        tile = keys.index_select(0, places[start : start + step])
        if tile.dtype == torch.float8_e4m3fn:
            tile = _widen(tile)
        # The pick must not depend on how many tokens share the step.
        products = linear(query, tile, torch.float32, invariant=True).view(tokens, heads, -1)
        scores[:, start : start + step] = _sum_heads(products.relu_().mul_(weights))
    return scores


def _widen(tile: Tensor) -> Tensor:
    """Returns `tile.bfloat16()`, for which torch would take longer than for the product."""
    out = tile.new_empty(tile.shape, dtype=torch.bfloat16)
    launch("widen", out, tile)
    return out


def _sum_heads(terms: Tensor) -> Tensor:
    """Sums over the heads, in the same order for every key.

    torch's `sum` adds its last columns in another order, so equal keys would not tie.
    """
    while (heads := terms.shape[1]) > 1:
        half = heads // 2
        terms[:, :half].add_(terms[:, heads - half :])
        terms = terms[:, : heads - half]
    return terms[:, 0]


def _best(scores: Tensor, top_k: int) -> Tensor:
    """Picks the best positions for each row of scores, which are a sequence's last tokens.

    Each score becomes a unique rank first, so that `topk` has no tie to break.
    """
    tokens, length = scores.shape
    bits = scores.nan_to_num_(torch.inf, torch.inf, -torch.inf).view(torch.int32)
    size = bits & 0x7FFFFFFF
    ranks = torch.where(bits < 0, -size, size).long().mul_(1 << 32).add_(torch.arange(length))
    future = torch.ones(tokens, tokens, dtype=torch.bool).triu(1)
    ranks[:, -tokens:].masked_fill_(future, torch.iinfo(torch.int64).min)
    return ranks.topk(top_k, sorted=False).indices.sort().values
