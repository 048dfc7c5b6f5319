"""Computes AttnRes, which gives each sub-layer a softmax mix of earlier residual sums.

A token carries a running sum p and a bank B. At site s, with the last sub-layer's output `delta`:

    p     += delta                                     rounded to p's dtype
    score  = query_s · v / sqrt(mean(v²) + eps)        for each v in B ∪ {p}
    x      = Σ softmax(score) · v                      rounded to p's dtype
    if s appends: B gains p, and p = 0
    return rms_norm(x, norm_weight_s)

Appending at every 2n-th site gives Block AttnRes with blocks of n layers, at every site Full
AttnRes, and at none a plain residual.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Protocol

from torch import Tensor


@dataclass(frozen=True)
class Sites:
    """The mixing sites of a model, or of one pipeline stage, in order."""

    queries: Tensor  # fp32 [S, D]: each site's score norm weight ⊙ its projection
    norm_weights: Tensor  # fp32 [S, D]: the norm of the sub-layer that follows
    appends: tuple[bool, ...]
    eps: float
    banked_before: int = 0  # entries that earlier pipeline stages made

    @cached_property
    def banked(self) -> tuple[int, ...]:
        """The number of bank entries before each site, followed by the number after the last."""
        return tuple(accumulate(map(int, self.appends), initial=self.banked_before))


class ResidualStream(Protocol):
    """The residual stream of one forward pass, built as `Stream(sites, running_sum, bank)`.

    It updates `running_sum` [T, D] and `bank` [T, sites.banked[-1], D] in place. Call `mix` once
    for each site, in order: a kernel may prepare later sites while it reads the bank for this one.
    """

    def mix(self, site: int, delta: Tensor | None) -> Tensor: ...
