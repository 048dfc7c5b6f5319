"""Collects the hidden states that a draft model reads from inside K3.

AttnRes leaves two tensors that could be called a layer's output, and a draft is trained on one:

- the running sum of the current block, which vLLM's own K3 hands over by default;
- the mix of that sum and the bank that the next layer reads, before its norm, which SGLang's does.
"""

from collections.abc import Collection
from dataclasses import dataclass, field

import torch
from torch import Tensor

from k3_kernels.attn_res import Sites
from k3_kernels.norm.reference import rms_norm
from k3_plugin.model.step import Residual


@dataclass(frozen=True)
class Taps:
    """Takes one forward pass's state after each of `layers`, which count from 0."""

    layers: Collection[int]
    mixed: bool
    states: list[Tensor] = field(default_factory=list)  # [T, D] each, in the order of the layers

    def record(self, sites: Sites, next_site: int, residual: Residual) -> None:
        state = _mix(sites, next_site, residual) if self.mixed else residual.running_sum
        self.states.append(state)


def _mix(sites: Sites, site: int, residual: Residual) -> Tensor:
    """Repeats a site's mix, which the kernels return only normalised.

    It widens one source at a time: for a prefill chunk, the whole bank in fp32 is gigabytes.
    """
    sources = [*residual.bank[:, : sites.banked[site]].unbind(1), residual.running_sum]
    scores = [rms_norm(x.float(), sites.queries[site], sites.eps).sum(-1) for x in sources]
    mixed = torch.zeros_like(residual.running_sum, dtype=torch.float32)
    for share, source in zip(torch.stack(scores).softmax(0), sources, strict=True):
        mixed.addcmul_(source, share[:, None])
    return mixed.to(residual.running_sum.dtype)
