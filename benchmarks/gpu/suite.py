"""Lists the cases. Each is built when its turn comes, so that only one holds memory."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from benchmarks.gpu import attn_res, experts, indexer, kda, mla, rows
from benchmarks.gpu.case import Case
from benchmarks.gpu.workloads import Shapes, Workloads

Suite = dict[str, list[Callable[[], Case]]]

# The width is the least that SGLang's AttnRes takes.
_TINY = Shapes(
    layers=3,
    layers_per_block=1,
    width=1024,
    heads=2,
    head_size=32,
    rank=32,
    rope=16,
    experts=4,
    top_k=2,
    expert_width=64,
    expert_inner=32,
)


def real_cases(device: torch.device) -> Suite:
    """Lists K3's shapes on one GPU, as peers publish them, and on one of 8, as it is served."""
    make = Workloads(Shapes(), device)
    return {
        "attn_res": [
            partial(attn_res.all_sites, make, 8192, ("attn_res_score", "attn_res_blend")),
            partial(attn_res.all_sites, make, 1),
            partial(attn_res.all_sites, make, 8, ("attn_res_few",)),
            partial(attn_res.all_sites, make, 64),
            partial(attn_res.all_sites, make, 512, ("attn_res_many",)),
        ],
        "kda": [
            partial(kda.decode, make, 64),
            partial(kda.prefill, make, 1, 8192),
            partial(kda.prefill, make, 8, 1024, swept=True),
        ],
        "mla": [
            partial(mla.decode, make, 1, 32768, ranks=8),
            partial(mla.decode, make, 32, 32768, ranks=8, swept="mla_split_few_heads"),
            partial(mla.decode, make, 16, 32768, ranks=1, swept="mla_split_many_heads"),
            partial(mla.prefill, make, 8192, ranks=8),
        ],
        "indexer": [
            partial(indexer.picks, make, 32, 1, 32768, top_k=2048),
            partial(indexer.picks, make, 1, 2048, 32768, top_k=2048),
        ],
        "experts": [
            partial(experts.layer, make, "mxfp4", 16, ranks=8, swept="experts_few"),
            partial(experts.layer, make, "mxfp4", 8192, ranks=8, swept="experts_many"),
            partial(experts.layer, make, "mxfp4", 16, ranks=8, whole=True),
            *(partial(experts.layer, make, name, 16, ranks=8) for name in ("nvfp4", "int4")),
        ],
        "rows": [
            partial(rows.norm, make, 8192),
            partial(rows.activation, make, 8192),
            partial(rows.routing, make, 16),
        ],
    }


def tiny_cases(device: torch.device, dtype: torch.dtype = torch.float32) -> Suite:
    """Lists small cases that reach the same launches, but for AttnRes's two phases."""
    make = Workloads(_TINY, device, dtype)
    many_heads = replace(make, shapes=replace(_TINY, heads=17))
    return {
        "attn_res": [
            partial(attn_res.all_sites, make, 2, ("attn_res_few",)),
            partial(attn_res.all_sites, make, 9, ("attn_res_many",)),
        ],
        "kda": [partial(kda.prefill, make, 1, 20, swept=True), partial(kda.decode, make, 2)],
        "mla": [
            partial(mla.decode, make, 1, 70, ranks=1, swept="mla_split_few_heads"),
            partial(mla.prefill, make, 20, ranks=1),
            partial(mla.decode, many_heads, 1, 70, ranks=1, swept="mla_split_many_heads"),
        ],
        "indexer": [partial(indexer.picks, make, 1, new, 70, top_k=16) for new in (1, 3)],
        "experts": [
            partial(experts.layer, make, "mxfp4", 2, ranks=1, swept="experts_few"),
            partial(experts.layer, make, "mxfp4", 33, ranks=2, whole=True, swept="experts_many"),
            partial(experts.layer, make, "nvfp4", 2, ranks=1),
        ],
        "rows": [partial(case, make, 2) for case in (rows.norm, rows.activation, rows.routing)],
    }
