"""Adds the new tokens to the cache, then attends folded or expanded, by the count of queries."""

from torch import Tensor

from k3_kernels.library import library_op
from k3_kernels.mla import MlaCache
from k3_kernels.mla.triton_expanded import WINDOW_BYTES, attend_expanded
from k3_kernels.mla.triton_folded import attend_folded
from k3_kernels.mla.triton_pages import Batch, append
from k3_kernels.sequences import Prefills, Sequences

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
        sequences.max_query_len,
        list(sequences.bound_prefills(tokens)),
        cache.has_new_rows,
    )
    return out.flatten(1)


def scratch_bytes(query: Tensor, kv_b: Tensor) -> int:
    """Bounds what `mla` takes beside its result, at any length. Folding takes less than this."""
    tokens, heads, _ = query.shape
    # Between windows, a query carries less than a key and a value, in fp32.
    return WINDOW_BYTES + 4 * tokens * heads * kv_b.shape[1]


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
    max_query_len: int,
    prefill_bounds: list[int],
    has_new_rows: bool,
) -> None:
    sequences, prefills = len(lengths), Prefills(*prefill_bounds)
    if sequences == 0 or len(query) == 0:
        return
    whole = Batch(page_table, query_start, lengths)
    if not has_new_rows:
        append(pages, latent, whole)

    def fold(batch: Batch, tokens: slice) -> None:
        if len(queries := query[tokens]):
            gates = None if gate is None else gate[tokens]
            attend_folded(out[tokens], queries, kv_b, gates, pages, batch)

    if max_query_len <= FOLDED_UP_TO:
        for start in range(0, len(query), _MOST_FOLDED_TOKENS):
            part = slice(start, min(start + _MOST_FOLDED_TOKENS, len(query)))
            fold(whole if len(query) <= _MOST_FOLDED_TOKENS else whole.only(part), part)
        return
    # A decoding row has at most one token. vLLM puts those rows first, and SGLang last.
    first, end, after = prefills.first_row, prefills.end_row, prefills.end_token
    fold(whole.rows(0, first), slice(first))
    if end < sequences:
        last = whole.rows(end, sequences)
        fold(
            last._replace(query_start=last.query_start - after),
            slice(after, after + sequences - end),
        )
    # This comes last. Where a leading row is empty, its fold takes in a prefill's first token.
    if first < end:
        attend_expanded(
            out, query, kv_b, gate, pages, whole.rows(first, end), prefills.total_length
        )
