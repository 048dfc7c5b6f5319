"""Decodes MXFP4: four-bit floats, two to a byte, with one power-of-two scale for 32 columns."""

import torch
from torch import Tensor

GROUP_SIZE = 32

_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def decode(packed: Tensor, scales: Tensor) -> Tensor:
    """Decodes values [N, K / 2] and scales [N, K / 32] to fp32 [N, K], low nibble first."""
    magnitudes = torch.tensor(_MAGNITUDES, dtype=torch.float32, device=packed.device)
    codes = torch.stack([packed & 0xF, packed >> 4], dim=-1).flatten(1)
    values = torch.cat([magnitudes, -magnitudes])[codes.int()]
    factors = scales.view(torch.float8_e8m0fnu).float()
    return (values.unflatten(1, (-1, GROUP_SIZE)) * factors[..., None]).flatten(1)
