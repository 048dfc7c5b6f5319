"""Times MLA from the query to the gated output. Decode is compared with memory bandwidth."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.gpu.case import Case, Trial
from benchmarks.gpu.workloads import Workloads
from k3_kernels.mla.triton import mla

_PAGE_SIZE = 64


def decode(make: Workloads, count: int, context: int, ranks: int, swept: str = "") -> Case:
    step = make.mla([1] * count, context - 1, _PAGE_SIZE, ranks)
    size, rank = make.shapes.head_size, make.shapes.rank

    def unpaged() -> Trial:
        """Folds `kv_b` as we do. A sequence's heads are its queries, as they share one key."""
        rows = step.cache.pages[step.cache.page_table].flatten(1, 2)[:, None, :context]
        rows[:, 0, -1] = step.latent
        values, (to_keys, to_values) = rows[..., :rank], step.kv_b.split(size, dim=1)

        def run() -> Tensor:
            folded = (step.query[..., :size].transpose(0, 1) @ to_keys).transpose(0, 1)
            query = torch.cat([folded, step.query[..., size:]], dim=2)[:, None]
            scale = step.query.shape[2] ** -0.5
            mixed = F.scaled_dot_product_attention(query, rows, values, scale=scale)[:, 0]
            out = (mixed.transpose(0, 1) @ to_values.mT).transpose(0, 1)
            return out.flatten(1) * step.gate.sigmoid()

        return Trial(run)

    return Case(
        f"MLA decode, batch {count}, context {context}, {len(step.kv_b)} heads",
        lambda: Trial(partial(mla, *step)),
        {"torch SDPA": unpaged},
        bytes_moved=context * step.latent.nbytes + step.kv_b.nbytes,
        in_graph=True,
        swept=(swept,) if swept else (),
    )


def prefill(make: Workloads, length: int, ranks: int) -> Case:
    step = make.mla([length], 0, _PAGE_SIZE, ranks)
    heads, size, rank = len(step.kv_b), make.shapes.head_size, make.shapes.rank

    def unpaged() -> Tensor:
        keys, values = (step.latent[:, :rank] @ step.kv_b.mT).split(size, dim=2)
        keys = torch.cat([keys, step.latent[:, rank:].expand(heads, -1, -1)], dim=2)
        query = step.query.transpose(0, 1)
        out = F.scaled_dot_product_attention(query[None], keys[None], values[None], is_causal=True)
        return out[0].transpose(0, 1).flatten(1) * step.gate.sigmoid()

    attention = heads * length * length * (step.query.shape[-1] + size)
    return Case(
        f"MLA prefill, {length} tokens, {heads} heads",
        lambda: Trial(partial(mla, *step)),
        {"torch SDPA": lambda: Trial(unpaged)},
        flops=attention + 2 * length * step.kv_b.numel(),
        swept=("mla_expand", "mla_flash"),
    )
