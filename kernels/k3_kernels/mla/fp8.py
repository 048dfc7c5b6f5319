"""Rounds cache rows to fp8, as the hosts' own K3 stores them: e4m3, a byte a value, scale 1."""

import torch
from torch import Tensor

# The hosts choose the second on AMD's MI300, where only the Triton kernels can meet it.
FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)


def as_stored(rows: Tensor, pages: Tensor) -> Tensor:
    """Returns rows in the pages' dtype. fp8 has no infinity, so large values stop at its limit."""
    if pages.dtype not in FP8 or rows.dtype == pages.dtype:
        return rows
    largest = torch.finfo(pages.dtype).max
    return rows.clamp(-largest, largest).to(pages.dtype)
