from dataclasses import dataclass

import torch
from torch import Tensor

from k3_kernels.attn_res import Sites
from k3_kernels.cpu_runtime import FLOATS, launch, require
from k3_kernels.library import library_op


@dataclass(frozen=True)
class Stream:
    sites: Sites
    running_sum: Tensor
    bank: Tensor

    def __post_init__(self) -> None:
        sites, running_sum = self.sites, self.running_sum
        require("running_sum", running_sum, [None, None], FLOATS)
        tokens, width = running_sum.shape
        require("bank", self.bank, [tokens, sites.banked[-1], width], [running_sum.dtype])
        require("queries", sites.queries, [len(sites.appends), width], [torch.float32])
        require("norm_weights", sites.norm_weights, sites.queries.shape, [torch.float32])
        if sites.banked_before < 0:
            raise ValueError(f"banked_before is {sites.banked_before}, but must not be negative")

    def mix(self, site: int, delta: Tensor | None) -> Tensor:
        sites, running_sum = self.sites, self.running_sum
        if not 0 <= site < len(sites.appends):
            raise ValueError(f"site is {site}, but there are {len(sites.appends)} sites")
        if delta is not None:
            require("delta", delta, running_sum.shape, [running_sum.dtype])
        out = running_sum.new_empty(running_sum.shape)
        _attn_res(
            out,
            running_sum,
            self.bank,
            delta,
            sites.queries[site],
            sites.norm_weights[site],
            sites.banked[site],
            sites.appends[site],
            sites.eps,
        )
        return out


@library_op("cpu_attn_res", mutates=("out", "running_sum", "bank"))
def _attn_res(
    out: Tensor,
    running_sum: Tensor,
    bank: Tensor,
    delta: Tensor | None,
    query: Tensor,
    norm_weight: Tensor,
    banked: int,
    appends: bool,
    eps: float,
) -> None:
    launch("attn_res", out, running_sum, bank, delta, query, norm_weight, banked, appends, eps)
