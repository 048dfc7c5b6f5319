"""Adds the new tokens to the cache, then attends folded or expanded, by the count of queries."""

from torch import Tensor

from k3_kernels.library import library_op
from k3_kernels.mla import MlaCache
from k3_kernels.mla.triton_expanded import attend_expanded
from k3_kernels.mla.triton_folded import attend_folded
from k3_kernels.mla.triton_pages import Batch, append
from k3_kernels.sequences import Sequences

# Up to this many new tokens a sequence, reading the context for each is cheaper than expanding it.
FOLDED_UP_TO = 8
# Folding takes about 300 KB of scratch for each token at 96 heads.
_MOST_FOLDED_TOKENS = 1024


def mla(
    query: Tensor,
    latent: Tensor,
    kv_b: Tensor,
    gate: Tensor | None,
    cache: MlaCache,
    sequences: Sequences,
) -> Tensor:
    tokens, heads, query_size = query.shape
    nope = query_size - (latent.shape[-1] - kv_b.shape[-1])
    out = query.new_empty(tokens, heads, kv_b.shape[1] - nope)
    _launch(
        out,
        cache.pages,
        query,
        latent,
        kv_b,
        gate,
        cache.page_table,
        sequences.query_start,
        sequences.lengths,
        sequences.num_decodes,
        sequences.max_query_len,
        sequences.max_length,
    )
    return out.flatten(1)


@library_op("triton_mla", mutates=("out", "pages"))
def _launch(
    out: Tensor,
    pages: Tensor,
    query: Tensor,
    latent: Tensor,
    kv_b: Tensor,
    gate: Tensor | None,
    page_table: Tensor,
    query_start: Tensor,
    lengths: Tensor,
    num_decodes: int,
    max_query_len: int,
    max_length: int,
) -> None:
    sequences = len(lengths)
    if sequences == 0 or len(query) == 0:
        return
    append(pages, latent, Batch(page_table, query_start, lengths))

    if max_query_len <= FOLDED_UP_TO and len(query) <= _MOST_FOLDED_TOKENS:
        folded, tokens = sequences, len(query)
    else:
        folded = tokens = num_decodes
    if folded > 0:
        batch = Batch(page_table, query_start, lengths[:folded])
        attend_folded(out[:tokens], query[:tokens], kv_b, gate, pages, batch)
    # This comes second. Where a decode row is empty, `tokens` takes in a later sequence's first.
    if folded < sequences:
        batch = Batch(page_table[folded:], query_start[folded : sequences + 1], lengths[folded:])
        attend_expanded(out, query, kv_b, gate, pages, batch, max_length)
