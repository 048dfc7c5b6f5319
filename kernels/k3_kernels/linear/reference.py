import torch
import torch.nn.functional as F
from torch import Tensor

from k3_kernels.formats import Matrix


def linear(x: Tensor, weight: Tensor | Matrix, out_dtype: torch.dtype | None = None) -> Tensor:
    floats = weight.decode() if isinstance(weight, Matrix) else weight
    return F.linear(x.float(), floats.float()).to(out_dtype or x.dtype)
