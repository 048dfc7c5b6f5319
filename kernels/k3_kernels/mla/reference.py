import torch
from torch import Tensor

from k3_kernels.mla import MlaCache
from k3_kernels.mla.fp8 import as_stored
from k3_kernels.sequences import Sequences

# Scores are made for this many queries at a time, so that memory is linear in the context.
_QUERY_CHUNK = 64


def mla(
    query: Tensor,
    latent: Tensor,
    kv_b: Tensor,
    gate: Tensor | None,
    cache: MlaCache,
    sequences: Sequences,
) -> Tensor:
    rank = kv_b.shape[-1]
    nope = query.shape[-1] - (latent.shape[-1] - rank)
    to_key, to_value = kv_b[:, :nope].float(), kv_b[:, nope:].float()
    out = query.new_zeros(*query.shape[:2], to_value.shape[1], dtype=torch.float32)

    latent = as_stored(latent, cache.pages)
    for row, tokens, past in sequences.spans():
        cache.pages[_locate(cache, row, past, past + len(latent[tokens]))] = latent[tokens]

    for row, tokens, past in sequences.spans():
        for start in range(tokens.start, tokens.stop, _QUERY_CHUNK):
            q = query[start : min(start + _QUERY_CHUNK, tokens.stop)].float()
            first = past + start - tokens.start
            rows = cache.pages[_locate(cache, row, 0, first + len(q))].float()
            c, r = rows[:, :rank], rows[:, rank:]

            # q_n · (to_key c) is taken as (q_n to_key) · c, which never builds a per-head key.
            folded = torch.einsum("thn,hnl->thl", q[..., :nope], to_key)
            scores = (folded @ c.T + q[..., nope:] @ r.T) * query.shape[-1] ** -0.5
            positions = torch.arange(len(rows), device=rows.device)
            scores.masked_fill_(positions > positions[first:, None, None], -torch.inf)
            attended = scores.softmax(-1) @ c
            out[start : start + len(q)] = torch.einsum("thl,hvl->thv", attended, to_value)

    out = out.flatten(1)
    return (out if gate is None else out * torch.sigmoid(gate.float())).to(query.dtype)


def _locate(cache: MlaCache, row: int, start: int, end: int) -> tuple[Tensor, Tensor]:
    positions = torch.arange(start, end, device=cache.pages.device)
    page_size = cache.pages.shape[1]
    return cache.page_table[row, positions // page_size].long(), positions % page_size
