"""Dense products go to torch: the vendor's library is the one to beat, on every GPU."""

import torch
import torch.nn.functional as F
from torch import Tensor


def linear(x: Tensor, weight: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
    out_dtype = out_dtype or x.dtype
    if x.is_cuda and x.dtype == weight.dtype:
        if out_dtype == x.dtype:
            return F.linear(x, weight)
        if out_dtype == torch.float32:
            return torch.mm(x, weight.T, out_dtype=out_dtype)
    # Mixed dtypes, or a CPU under the interpreter. A model on a GPU has cast its weights.
    return F.linear(x.float(), weight.float()).to(out_dtype)
