import torch
import torch.nn.functional as F
from torch import Tensor

from k3_kernels.formats import Matrix
from k3_kernels.linear import Weight, rounded
from k3_kernels.linear.int4 import Int4Weight, round_activations


def linear(x: Tensor, weight: Weight, out_dtype: torch.dtype | None = None) -> Tensor:
    inputs = round_activations(x) if isinstance(weight, Int4Weight) else x.float()
    if not isinstance(weight, Tensor):
        weight = weight.decode() if isinstance(weight, Matrix) else rounded.decode(weight)
    return F.linear(inputs, weight.float()).to(out_dtype or x.dtype)
