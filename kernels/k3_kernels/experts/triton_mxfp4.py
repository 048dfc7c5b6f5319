"""Reorders MXFP4 weights, with no loss, so that a kernel can decode them quickly.

A *panel* is 128 columns of a matrix: four groups of 32, each with one scale. A row of a panel is
32 half-words, and nibble g of half-word c holds column c of group g. So one mask takes two
neighbouring columns from a word, which is how tensor cores want them in a register. A panel's
rows are adjacent, so each step of a program reads one run of memory.

Up to three groups are left over after the last panel, as where K3's experts are cut for 16 or 32
ranks. Each follows as a narrow panel, whose row is 8 half-words: nibble j of half-word c holds
column 8j + c. So nothing is padded, and an expert takes the bytes that it takes on disk.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from k3_kernels.formats import mxfp4
from k3_kernels.triton_numerics import INTERPRETED, narrow

GROUP = tl.constexpr(mxfp4.GROUP_SIZE)
PANEL = tl.constexpr(4 * mxfp4.GROUP_SIZE)


def to_panels(packed: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Reorders the bytes of each expert in values [E, N, K / 2] and scales [E, N, K / 32]."""
    whole = scales.shape[2] // 4 * 4  # groups in panels
    groups = packed.unflatten(2, (-1, mxfp4.GROUP_SIZE // 2))
    codes = [
        _interleave(groups[:, :, :whole].unflatten(2, (whole // 4, 4))),
        _interleave(groups[:, :, whole:].unflatten(3, (4, 4))),
    ]
    exponents = [scales[..., :whole].unflatten(2, (whole // 4, 4)), scales[..., whole:]]
    return _join(codes).view(packed.shape), _join(exponents).view(scales.shape)


def _interleave(runs: Tensor) -> Tensor:
    """Turns four runs of n bytes into n words, with run j in nibble j of each half-word."""
    even, odd = runs[..., 0::2, :], runs[..., 1::2, :]
    return torch.cat([(even & 0xF) | (odd << 4), (even >> 4) | (odd & 0xF0)], dim=-2).mT


def _join(parts: list[Tensor]) -> Tensor:
    """Lays each expert's panels end to end, from parts [E, N, panels, ...]."""
    return torch.cat([part.transpose(1, 2).flatten(1) for part in parts], dim=1)


@triton.jit
def load_panel(
    codes: tl.tensor, scales: tl.tensor, rows: tl.tensor, dtype: tl.constexpr
) -> tl.tensor:
    """Loads and decodes an expert's panel [n, 128]. `rows` [n, 1] count on from panel to panel.

    The groups are joined, in registers, for one product. On Blackwell, each product in a chain
    would take tensor memory of its own.
    """
    words = tl.load(codes.to(tl.pointer_type(tl.uint32)) + rows * 16 + tl.arange(0, 16)[None, :])
    exponents = tl.load(scales.to(tl.pointer_type(tl.int32)) + rows)
    groups = ()  # type: tuple[tl.tensor, ...]
    for index in tl.static_range(4):
        pairs = (words >> 8 * (index // 2)) & (0x000F000F << 4 * (index % 2))
        groups += (_decode(pairs, 4 * (index % 2), (exponents >> 8 * index) & 0xFF, dtype),)
    joined = tl.join(tl.join(groups[0], groups[2]), tl.join(groups[1], groups[3]))
    return tl.reshape(tl.permute(joined, 0, 2, 3, 1), [rows.shape[0], PANEL])


@triton.jit
def load_narrow_panel(
    codes: tl.tensor, scales: tl.tensor, rows: tl.tensor, dtype: tl.constexpr
) -> tl.tensor:
    """Loads and decodes a leftover group [n, 32]. `rows` count on from group to group."""
    words = tl.load(codes.to(tl.pointer_type(tl.uint32)) + rows * 4 + tl.arange(0, 4)[None, :])
    nibbles = words[:, None, :] >> (4 * tl.arange(0, 4)).to(tl.uint32)[None, :, None]
    pairs = tl.reshape(nibbles, [rows.shape[0], 16]) & 0x000F000F
    return _decode(pairs, 0, tl.load(scales + rows).to(tl.int32), dtype)


@triton.jit
def _decode(
    pairs: tl.tensor, OFFSET: tl.constexpr, exponents: tl.tensor, dtype: tl.constexpr
) -> tl.tensor:
    """Decodes words that have one code in each half, at bit `OFFSET`.

    The result is exact, except that scale 0 reads as 0 and scale 255 as infinity.
    With its sign at bit 15 and its other bits at 8 to 6, a code is the bf16 of its value times
    2**-126, subnormal included. One multiplication copies it to both places.
    """
    pairs = (pairs * (0x1040 >> OFFSET)) & 0x81C081C0
    halves = tl.interleave(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16))
    factors = (exponents << 7).to(tl.uint16)
    return narrow(_from_bits(halves, dtype) * 2.0**126 * _from_bits(factors, dtype), dtype)


@triton.jit
def _from_bits(bf16_bits: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if dtype == tl.bfloat16 and not INTERPRETED:
        value = bf16_bits.to(tl.bfloat16, bitcast=True)
    else:
        value = (bf16_bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return value
