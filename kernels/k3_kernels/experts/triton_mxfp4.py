"""Reorders MXFP4 weights, with no loss, so that a kernel can decode them quickly.

A *panel* is 128 columns of a matrix: four groups of 32, each with one scale. A row of a panel is
32 half-words, and nibble g of half-word c holds column c of group g. So one mask takes two
neighbouring columns from a word, which is how tensor cores want them in a register. A panel's
rows are adjacent, so each step of a program reads one run of memory.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from k3_kernels.experts import mxfp4
from k3_kernels.triton_numerics import INTERPRETED, narrow

GROUP = tl.constexpr(mxfp4.GROUP_SIZE)
PANEL = tl.constexpr(4 * mxfp4.GROUP_SIZE)
_WORDS = tl.constexpr(16)


def to_panels(packed: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Returns int32 codes [panels, N, 16] and scales [panels, N, 1]. Zeros pad the last panel."""
    rows, missing = len(packed), -scales.shape[1] % 4
    packed = F.pad(packed, (0, missing * mxfp4.GROUP_SIZE // 2))
    codes = torch.stack([packed & 0xF, packed >> 4], dim=-1).view(rows, -1, 4, mxfp4.GROUP_SIZE)
    halves = (codes[:, :, 0::2] | codes[:, :, 1::2] << 4).permute(1, 0, 3, 2)
    exponents = F.pad(scales, (0, missing)).view(rows, -1, 4).transpose(0, 1)
    words = halves.flatten(2).contiguous().view(torch.int32)
    return words, exponents.contiguous().view(torch.int32)


@triton.jit
def load_panel(codes: tl.tensor, scales: tl.tensor, rows: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Loads the codes and scales of `rows` [n, 1], whose numbers run on from panel to panel."""
    return tl.load(codes + rows * _WORDS + tl.arange(0, _WORDS)[None, :]), tl.load(scales + rows)


@triton.jit
def decode_group(
    words: tl.tensor, scales: tl.tensor, INDEX: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """Decodes one group [n, 32] of a panel's rows.

    The result is exact, except that scale 0 reads as 0 and scale 255 as infinity.
    With its sign at bit 15 and its other bits at 8 to 6, a code is the bf16 of its value times
    2**-126, subnormal included. One multiplication copies it to both places.
    """
    OFFSET: tl.constexpr = 4 * (INDEX % 2)
    pairs = (words.to(tl.uint32) >> 8 * (INDEX // 2)) & (0x000F000F << OFFSET)
    pairs = (pairs * (0x1040 >> OFFSET)) & 0x81C081C0
    halves = tl.interleave(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16))
    factors = (((scales >> 8 * INDEX) & 0xFF) << 7).to(tl.uint16)
    return narrow(_from_bits(halves, dtype) * 2.0**126 * _from_bits(factors, dtype), dtype)


@triton.jit
def _from_bits(bf16_bits: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if dtype == tl.bfloat16 and not INTERPRETED:
        value = bf16_bits.to(tl.bfloat16, bitcast=True)
    else:
        value = (bf16_bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return value
