"""Lists the cases. Each is built when its turn comes, so that only one holds memory."""

from collections.abc import Callable
from functools import partial

import torch

from benchmarks.gpu import attn_res, experts, kda, mla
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
    make = Workloads(Shapes(), device)
    return {
        "attn_res": [partial(attn_res.all_sites, make, n, n <= 64) for n in (8192, 1, 8, 64)],
        "kda": [
            partial(kda.prefill, make, 1, 8192),
            partial(kda.prefill, make, 8, 1024),
            partial(kda.decode, make, 64),
        ],
        "mla": [
            partial(mla.decode, make, 1, 32768, ranks=8),
            partial(mla.decode, make, 32, 32768, ranks=8),
            partial(mla.prefill, make, 8192, ranks=8),
        ],
        "experts": [partial(experts.mxfp4, make, n, n <= 64) for n in (16, 8192)],
    }


def tiny_cases(device: torch.device) -> Suite:
    """Lists small cases, in fp32 because the interpreter gets the peers' bf16 products wrong."""
    make = Workloads(_TINY, device, torch.float32)
    return {
        "attn_res": [partial(attn_res.all_sites, make, 2, True)],
        "kda": [partial(kda.prefill, make, 1, 20), partial(kda.decode, make, 2)],
        "mla": [partial(mla.decode, make, 1, 70, ranks=1), partial(mla.prefill, make, 20, ranks=1)],
        "experts": [partial(experts.mxfp4, make, 2, True)],
    }
