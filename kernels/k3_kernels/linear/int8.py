"""Rounds a weight to int8, with a bf16 scale for each 32 columns of a row: 8.5 bits a value.

    peak  = the group's value of the largest magnitude; of opposites, the negative one
    scale = peak / -128                                  rounded to bf16
    value = round(w / scale)                             ties to even, within -128 to 127

The signed scale puts all 256 codes to use, and keeps a bf16 peak exact. Activations are not
quantised. value · scale is exact in fp32, and rounded where a kernel multiplies in bf16. These
functions are the plain-torch reference.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

GROUP_SIZE = 32


class Int8Weight(NamedTuple):
    values: Tensor  # int8 [N, 32 · groups]; zeros fill up the last group
    scales: Tensor  # bf16 [N, groups]
    columns: int


def quantize(weight: Tensor) -> Int8Weight:
    columns = weight.shape[1]
    groups = F.pad(weight.float(), (0, -columns % GROUP_SIZE)).unflatten(1, (-1, GROUP_SIZE))
    least, most = groups.aminmax(dim=2)
    scales = (torch.where(most > -least, most, least) / -128).bfloat16()
    values = (groups / scales[..., None]).nan_to_num(0).round().clamp(-128, 127)
    return Int8Weight(values.to(torch.int8).flatten(1), scales, columns)


def decode(weight: Int8Weight) -> Tensor:
    groups = weight.values.unflatten(1, (-1, GROUP_SIZE)) * weight.scales.float()[..., None]
    return groups.flatten(1)[:, : weight.columns]
