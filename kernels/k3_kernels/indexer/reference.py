import torch
from torch import Tensor

from k3_kernels.indexer import Selection, Slots
from k3_kernels.mla import MlaCache
from k3_kernels.mla.fp8 import as_stored
from k3_kernels.sequences import Sequences


def select(
    query: Tensor, weights: Tensor, rows: Tensor, cache: MlaCache, sequences: Sequences, top_k: int
) -> Selection:
    slots, page_size = Slots.of(cache.pages), cache.pages.shape[1]
    picked = rows.new_zeros(len(rows), top_k, dtype=torch.int32)
    counts = rows.new_zeros(len(rows), dtype=torch.int32)

    def locate(row: int, start: int, end: int) -> Tensor:
        positions = torch.arange(start, end, device=rows.device)
        return slots.at(cache.page_table[row], positions, page_size)

    rows = as_stored(rows, cache.pages)
    for row, tokens, past in sequences.spans():
        slots.rows[locate(row, past, past + len(rows[tokens])), 0] = rows[tokens]

    for row, tokens, past in sequences.spans():
        places = locate(row, 0, past + len(rows[tokens]))
        keys = slots.rows[places, 0, -query.shape[2] :].double()
        for seen, token in enumerate(range(tokens.start, tokens.stop), past + 1):
            # Rounded from fp64, so that equal keys tie in whatever order a product is summed.
            products = keys[:seen] @ query[token].double().T
            scores = (products.relu() * weights[token].double()).sum(1).float()
            order = scores.where(~scores.isnan(), torch.inf).argsort(stable=True)
            best = order[-top_k:].sort().values
            picked[token, : len(best)], counts[token] = places[best], len(best)
    return Selection(picked, counts)
