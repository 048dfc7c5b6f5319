from functools import cached_property

import torch
from torch import Tensor

from k3_kernels.attn_res import Sites
from k3_kernels.cpu_runtime import FLOATS, launch, require
from k3_kernels.library import library_op

# One read of the bank also serves up to this many later sites, through an fp32 summary for each.
_MAX_AHEAD = 3
_MAX_SUMMARY_BYTES = 2**28
# A smaller bank is about as quick to read again as its summary is to write and read.
_MIN_BANKED = 3
_SUMMARY_TRAILER = 16  # holds two numbers, and keeps the next summary on a cache line


class Stream:
    def __init__(self, sites: Sites, running_sum: Tensor, bank: Tensor) -> None:
        require("running_sum", running_sum, [None, None], FLOATS)
        tokens, width = running_sum.shape
        require("bank", bank, [tokens, sites.banked[-1], width], [running_sum.dtype])
        require("queries", sites.queries, [len(sites.appends), width], [torch.float32])
        require("norm_weights", sites.norm_weights, sites.queries.shape, [torch.float32])
        if sites.banked_before < 0:
            raise ValueError(f"banked_before is {sites.banked_before}, but must not be negative")
        self.sites, self.running_sum, self.bank = sites, running_sum, bank
        self.summarized = range(0)  # the sites whose summaries are held
        self._summary_width = width + _SUMMARY_TRAILER
        summary_bytes = max(tokens, 1) * self._summary_width * torch.float32.itemsize
        self._room = min(_MAX_AHEAD, _MAX_SUMMARY_BYTES // summary_bytes)

    def mix(self, site: int, delta: Tensor | None) -> Tensor:
        sites, running_sum = self.sites, self.running_sum
        if not 0 <= site < len(sites.appends):
            raise ValueError(f"site is {site}, but there are {len(sites.appends)} sites")
        if delta is not None:
            require("delta", delta, running_sum.shape, [running_sum.dtype])

        prepared, ahead, count = None, None, 0
        if site in self.summarized:
            prepared = self._summaries[:, site - self.summarized.start]
        elif count := self._count_ahead(site):
            self.summarized = range(site + 1, site + 1 + count)
            ahead = self._summaries[:, :count]

        out = running_sum.new_empty(running_sum.shape)
        _attn_res(
            out,
            running_sum,
            self.bank,
            delta,
            sites.norm_weights[site],
            sites.queries[site : site + 1 + count],
            prepared,
            ahead,
            sites.banked[site],
            sites.appends[site],
            sites.eps,
        )
        return out

    def _count_ahead(self, site: int) -> int:
        """Counts the next sites that see the same bank and are worth summarizing now."""
        banked = self.sites.banked[site]
        if banked < _MIN_BANKED:
            return 0
        return self.sites.banked[site + 1 : -1][: self._room].count(banked)

    @cached_property
    def _summaries(self) -> Tensor:
        shape = (len(self.running_sum), self._room, self._summary_width)
        return self.running_sum.new_empty(shape, dtype=torch.float32)


@library_op("cpu_attn_res", mutates=("out", "running_sum", "bank", "ahead"))
def _attn_res(
    out: Tensor,
    running_sum: Tensor,
    bank: Tensor,
    delta: Tensor | None,
    norm_weight: Tensor,
    queries: Tensor,
    prepared: Tensor | None,
    ahead: Tensor | None,
    banked: int,
    appends: bool,
    eps: float,
) -> None:
    tensors = (out, running_sum, bank, delta, norm_weight, queries, prepared, ahead)
    launch("attn_res", *tensors, banked, appends, eps)
