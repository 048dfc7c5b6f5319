from dataclasses import dataclass

import torch
from torch import Tensor

from k3_kernels.attn_res import Sites
from k3_kernels.norm.reference import rms_norm


@dataclass(frozen=True)
class Stream:
    sites: Sites
    running_sum: Tensor
    bank: Tensor

    def mix(self, site: int, delta: Tensor | None) -> Tensor:
        sites, running_sum = self.sites, self.running_sum
        banked = sites.banked[site]
        if delta is not None:
            running_sum += delta

        sources = torch.cat([self.bank[:, :banked], running_sum[:, None]], dim=1).float()
        scores = rms_norm(sources, sites.queries[site], sites.eps).sum(-1)
        mixed = (scores.softmax(-1)[..., None] * sources).sum(1).to(running_sum.dtype)

        if sites.appends[site]:
            self.bank[:, banked] = running_sum
            running_sum.zero_()
        return rms_norm(mixed, sites.norm_weights[site], sites.eps)
