"""Leaves products with floats to torch, which calls the GPU vendor's tuned library."""

import torch
import torch.nn.functional as F
from torch import Tensor

from k3_kernels.formats import Matrix
from k3_kernels.linear.triton_packed import linear_packed
from k3_kernels.triton_runtime import report_fallback


def linear(x: Tensor, weight: Tensor | Matrix, out_dtype: torch.dtype | None = None) -> Tensor:
    out_dtype = out_dtype or x.dtype
    if isinstance(weight, Matrix):
        return linear_packed(x, weight, out_dtype)
    if x.is_cuda and x.dtype == weight.dtype:
        if out_dtype == x.dtype:
            return F.linear(x, weight)
        if out_dtype == torch.float32:
            return torch.mm(x, weight.T, out_dtype=out_dtype)
    if x.is_cuda:
        report_fallback(f"A product of {x.dtype} and {weight.dtype} is taken slowly, in fp32.")
    return F.linear(x.float(), weight.float()).to(out_dtype)
