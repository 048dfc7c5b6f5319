"""Chooses, for each site, between the one-pass kernel and the two-phase schedule.

With n bank entries, one pass moves 4 + n rows for each token. When g sites share a read of the
bank, each moves 6 + (n - 2) / g. So sharing pays from three entries on, once the bank is too large
for the GPU's cache.
"""

from functools import partial
from itertools import groupby, pairwise

import torch
from torch import Tensor

from k3_kernels.attn_res import Sites
from k3_kernels.attn_res.triton_one_pass import mix_in_one_pass
from k3_kernels.attn_res.triton_site import Site
from k3_kernels.attn_res.triton_two_phase import mix_from_blend, score_entries
from k3_kernels.library import library_op
from k3_kernels.triton_layout import Rows, rows, stack
from k3_kernels.triton_runtime import report_fallback

# A smaller running sum takes one pass at every site: up to 585 tokens of K3 in bf16.
TWO_PHASE_FROM_BYTES = 8 * 2**20
# The most that blends and scores take together. Groups shrink to fit, down to single sites.
SCRATCH_BYTES = 640 * 2**20

_FEWEST_ENTRIES = 3
_LARGEST_GROUP = 12


class Stream:
    def __init__(self, sites: Sites, running_sum: Tensor, bank: Tensor) -> None:
        self.sites, self.running_sum, self.bank = sites, running_sum, bank
        # Each site on the two-phase schedule, with the sites that share its read of the bank.
        self.groups = _plan_groups(sites, _group_limit(sites, running_sum))
        self._scored = 0
        if self.groups:
            tokens, width = running_sum.shape
            followers = max(map(len, self.groups.values())) - 1
            self.blends = running_sum.new_empty(tokens, followers, width)
            self.scores = running_sum.new_empty(
                tokens, len(sites.appends), sites.banked[-1], dtype=torch.float32
            )

    def mix(self, site: int, delta: Tensor | None) -> Tensor:
        sites = self.sites
        out = self.running_sum.new_empty(self.running_sum.shape)
        launch = partial(
            _launch,
            out=out,
            running_sum=self.running_sum,
            bank=self.bank,
            delta=delta,
            query=sites.queries[site],
            norm_weight=sites.norm_weights[site],
            eps=sites.eps,
            banked=sites.banked[site],
            appends=sites.appends[site],
        )
        if (group := self.groups.get(site)) is None:
            launch()
        else:
            self._score_new_entries(site)
            scores = self.scores[:, site:]
            launch(blends=self.blends, scores=scores, member=group.index(site), members=len(group))
        return out

    def _score_new_entries(self, site: int) -> None:
        sites = self.sites
        new = slice(self._scored, sites.banked[site])
        if new.start < new.stop:
            scores = self.scores[:, site:, new]
            score_entries(scores, self.bank[:, new], sites.queries[site:], sites.eps)
            self._scored = new.stop


@library_op("triton_attn_res", mutates=("out", "running_sum", "bank", "blends"))
def _launch(
    out: Tensor,
    running_sum: Tensor,
    bank: Tensor,
    delta: Tensor | None,
    query: Tensor,
    norm_weight: Tensor,
    eps: float,
    banked: int,
    appends: bool,
    blends: Tensor | None = None,
    scores: Tensor | None = None,
    member: int = 0,
    members: int = 1,
) -> None:
    sums = Rows(running_sum, running_sum.stride(0))
    site = Site(out, sums, stack(bank), rows(delta), query, norm_weight, eps)
    if blends is None or scores is None:
        mix_in_one_pass(site, banked, appends)
    else:
        mix_from_blend(site, banked, appends, blends, scores, member, members)


def _group_limit(sites: Sites, running_sum: Tensor) -> int:
    row_bytes = running_sum.numel() * running_sum.element_size()
    if row_bytes == 0 or row_bytes < TWO_PHASE_FROM_BYTES:
        return 1
    score_bytes = 4 * len(running_sum) * len(sites.appends) * sites.banked[-1]
    followers = (SCRATCH_BYTES - score_bytes) // row_bytes
    if followers < 1:
        report_fallback("AttnRes reads the bank at every site: the batch is too large to group.")
    return min(_LARGEST_GROUP, 1 + followers)


def _plan_groups(sites: Sites, limit: int) -> dict[int, range]:
    """Cuts each run of sites that see the same bank into near-equal groups of at most `limit`."""
    groups: dict[int, range] = {}
    if limit < 2:
        return groups
    for banked, members in groupby(range(len(sites.appends)), sites.banked.__getitem__):
        run = list(members)
        count = -(-len(run) // limit)
        for start, stop in pairwise(run[0] + len(run) * cut // count for cut in range(count + 1)):
            if banked >= _FEWEST_ENTRIES and stop - start > 1:
                groups |= dict.fromkeys(range(start, stop), range(start, stop))
    return groups
