"""Packs weights as MXFP4, the inverse of the kernels' `decode`."""

import torch
from torch import Tensor

from k3_kernels.formats.mxfp4 import GROUP_SIZE, decode

# Halfway between neighbours of (0, 0.5, 1, 1.5, 2, 3, 4, 6).
_BOUNDARIES = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0])
# A peak up to here is better clipped to 6 than given a scale twice as coarse.
_LARGEST = 7
_BIAS = 127


def encode(weight: Tensor) -> tuple[Tensor, Tensor]:
    """uint8 [N, K / 2] and uint8 [N, K / 32] from fp32 [N, K]."""
    groups = weight.unflatten(1, (-1, GROUP_SIZE))
    exponents = (groups.abs().amax(-1) / _LARGEST).log2().ceil().clamp(min=1 - _BIAS)
    scaled = (groups * torch.exp2(-exponents)[..., None]).flatten(1)
    codes = (torch.bucketize(scaled.abs(), _BOUNDARIES) + 8 * (scaled < 0)).to(torch.uint8)
    return codes[:, 0::2] | codes[:, 1::2] << 4, (exponents + _BIAS).to(torch.uint8)


def rounded(weight: Tensor) -> Tensor:
    """The values that packing leaves, with the gradient of the weight itself."""
    return decode(*encode(weight.detach())) + (weight - weight.detach())
