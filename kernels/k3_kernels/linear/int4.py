"""Rounds a weight to 4-bit codes, with a step and a zero point for each 32 columns of a row.

    weight = scale · step · (8 · code − zero)

`scale` is the row's, in fp32. A group's `step` (9 bits) and `zero` (7 bits) share a 16-bit word,
which makes 4.5 bits a value. They are fitted by least squares, from four guesses at how far the
codes should reach. The sums in that fit are of integers, so every machine finds the same codes.

Products with these weights round their activations to 8 bits, with a step for each 32 columns:

    y      = x / the token's largest magnitude
    factor = floor(16384 · the group's largest |y|) + 1
    byte   = round(y · 127 · 16384 / factor)             ties to even, so within ±127

These functions are the plain-torch reference.
"""

from itertools import product
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from k3_kernels.formats import Matrix
from k3_kernels.formats.int4 import Int4
from k3_kernels.formats.mxfp4 import MXFP4

GROUP_SIZE = 32

# A row's largest magnitude, in units of its scale. Times 15 and 32, it is still exact in fp32.
_PEAK = 28800
_OVERHANGS = (0.0, 0.5)  # the codes by which a group's extremes may lie outside the 16
_LARGEST_FACTOR = 16384


class Int4Weight(NamedTuple):
    values: Tensor  # uint8 [N, 16 · groups]; column 2i is in the low half of byte i
    grids: Tensor  # uint16 [N, groups]: step · 128 + zero
    scales: Tensor  # fp32 [N]
    columns: int


def quantize(weight: Tensor) -> Int4Weight:
    groups = _grouped(weight)
    peaks = groups.abs().amax((1, 2), keepdim=True)
    units = (groups / peaks * _PEAK).nan_to_num(0).round()

    fits = (_fit(units, below, above) for below, above in product(_OVERHANGS, repeat=2))
    best = next(fits)
    for fit in fits:
        best = torch.where(fit[0] < best[0], fit, best)
    _, step, zero = best

    codes = ((units / step + zero) / 8).round().clamp(0, 15).flatten(1).byte()
    grids = (step * 128 + zero)[..., 0].to(torch.uint16)
    values = codes[:, 0::2] | codes[:, 1::2] << 4
    return Int4Weight(values, grids, peaks.flatten() / _PEAK, weight.shape[1])


def decode(weight: Int4Weight) -> Tensor:
    codes = torch.stack([weight.values & 15, weight.values >> 4], dim=2).flatten(1)
    grids = weight.grids.int()[..., None]
    units = (grids >> 7) * (8 * codes.unflatten(1, (-1, GROUP_SIZE)) - (grids & 127))
    return units.flatten(1)[:, : weight.columns] * weight.scales[:, None]


def has_integer_product(matrix: Matrix) -> bool:
    """Says whether a stored weight can meet rounded activations: MXFP4, or the commonest int4."""
    if matrix.format == Int4(GROUP_SIZE):
        return matrix.scales is not None and matrix.scales.dtype == torch.bfloat16
    return matrix.format == MXFP4


def round_activations(x: Tensor) -> Tensor:
    """Returns, in fp32, the values that stand for `x` in an integer product."""
    groups = _grouped(x)
    peaks = groups.abs().amax((1, 2), keepdim=True)
    y = groups / peaks.where(peaks > 0, 1)
    factors = (y.abs().amax(2, keepdim=True) * _LARGEST_FACTOR).floor() + 1
    largest = torch.tensor(127.0 * _LARGEST_FACTOR)
    rounded = (y * (largest / factors)).round() * factors * (peaks / largest)
    return rounded.flatten(1)[:, : x.shape[1]]


def _grouped(matrix: Tensor) -> Tensor:
    padded = F.pad(matrix.float(), (0, -matrix.shape[1] % GROUP_SIZE))
    return padded.unflatten(1, (-1, GROUP_SIZE))


def _fit(units: Tensor, below: float, above: float) -> Tensor:
    """Guesses each group's codes, and returns the error, step and zero of the line through them.

    The error leaves out a term that is the same for every guess.
    """
    least, most = units.amin(2, True).clamp(max=0), units.amax(2, True).clamp(min=0)
    gain = torch.tensor(15 + below + above) / (most - least).clamp(min=120)
    codes = ((units - least) * gain - below).round().clamp(0, 15)
    c, cc, u, cu = (terms.sum(2, True) for terms in (codes, codes * codes, units, codes * units))

    spread = GROUP_SIZE * cc - c * c
    slope = torch.where(spread > 0, (GROUP_SIZE * cu - c * u) / spread, gain.reciprocal())
    step = (slope / 8).round().clamp(1, 511)
    zero = ((8 * c - u / step) / GROUP_SIZE).round().clamp(0, 127)
    squares, products = 64 * cc - 16 * zero * c + GROUP_SIZE * zero * zero, 8 * cu - zero * u
    return torch.stack([step * (step * squares - 2 * products), step, zero])
