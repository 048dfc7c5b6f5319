import torch
import torch.nn.functional as F
from torch import Tensor


def linear(x: Tensor, weight: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
    return F.linear(x.float(), weight.float()).to(out_dtype or x.dtype)
