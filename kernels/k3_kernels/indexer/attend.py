"""Runs any kernel set's `mla` over selected rows, by treating each token as a sequence."""

from collections.abc import Callable

import torch
from torch import Tensor

from k3_kernels.indexer import Selection, Slots
from k3_kernels.mla import MlaCache
from k3_kernels.sequences import Sequences

# On a GPU, a one-token sequence takes about 300 KB of scratch at 96 heads.
_MOST_TOKENS = 1024


def attend_selected(
    mla: Callable[[Tensor, Tensor, Tensor, Tensor | None, MlaCache, Sequences], Tensor],
    query: Tensor,
    kv_b: Tensor,
    gate: Tensor | None,
    pages: Tensor,
    selection: Selection,
) -> Tensor:
    """Attends to the selected rows only. `pages` must already hold the new tokens' latents."""
    rows, parts = Slots.of(pages).rows, []
    for start in range(0, max(len(query), 1), _MOST_TOKENS):
        part = slice(start, start + _MOST_TOKENS)
        slots, counts = selection.slots[part], selection.counts[part]
        # `mla` may store a sequence's last row, so it is handed what that row holds already.
        last = slots.gather(1, (counts.long() - 1).clamp(min=0)[:, None])[:, 0]
        starts = torch.arange(len(counts) + 1, dtype=torch.int32, device=counts.device)
        parts.append(
            mla(
                query[part],
                rows[last, 0],
                kv_b,
                None if gate is None else gate[part],
                MlaCache(rows, slots, has_new_rows=True),
                Sequences(starts, counts, len(counts), 1, slots.shape[1]),
            )
        )
    return parts[0] if len(parts) == 1 else torch.cat(parts)
