"""Decodes a block of a packed weight in registers, from the layout that the checkpoint has.

MXFP4 experts do not come here: `experts/triton_mxfp4.py` reorders them for a faster decoder.
"""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from k3_kernels.formats import Matrix, int4, mxfp4, nvfp4
from k3_kernels.triton_numerics import narrow

# No format's scale covers fewer columns.
_RUN = tl.constexpr(nvfp4.GROUP_SIZE)


def flatten(matrix: Matrix) -> tuple[list[Tensor | None], str, int]:
    """Returns a matrix's tensors, decoder and group size, which can pass through `library_op`."""
    values, scales, format, *others = matrix
    parts = [None if part is None else part.contiguous() for part in (values, scales, *others)]
    if isinstance(format, int4.Int4):
        return parts, "int4", format.group_columns
    return parts, *_DECODERS[format]


_DECODERS: dict[Any, tuple[str, int]] = {
    None: ("", 0),
    mxfp4.MXFP4: ("mxfp4", mxfp4.GROUP_SIZE),
    nvfp4.NVFP4: ("nvfp4", nvfp4.GROUP_SIZE),
}


def arguments(parts: Sequence[Tensor | None], decoder: str, group_size: int) -> dict[str, Any]:
    """Names what `flatten` returned, as the kernels that call `load_block` do."""
    named = dict(
        zip(("values", "scales", "zeros", "column_groups", "divisors"), parts, strict=True)
    )
    groups = 0 if (scales := named["scales"]) is None else scales.shape[-1]
    return {**named, "DECODER": decoder, "GROUP_SIZE": group_size, "GROUPS": groups}


def block_columns(weight: dict[str, Any], wanted: int) -> int:
    """Narrows a block of a weight in activation order, whose many scales would spill registers."""
    return wanted if weight["column_groups"] is None else min(wanted, 16)


@triton.jit
def load_block(
    values: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    column_groups: tl.tensor,
    index: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    DECODER: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """Decodes `rows` [n, 1] from column `first` on, in matrix `index` of a stack of [N, K] ones.

    Columns past K are zero. The caller divides its sums by the matrix's divisor, if it has one.
    """
    stacked = index * N + rows.to(tl.int64)
    pairs = first // 2 + tl.arange(0, BLOCK // 2)[None, :]
    packed = tl.load(values + stacked * (K // 2) + pairs, pairs < K // 2, 0).to(tl.int32)
    codes = tl.interleave(packed & 0xF, packed >> 4)

    if column_groups is None:
        columns = first + _RUN * tl.arange(0, BLOCK // _RUN)[None, :]
        groups = columns // GROUP_SIZE
    else:
        columns = first + tl.arange(0, BLOCK)[None, :]
        groups = tl.load(column_groups + index * K + columns, columns < K, 0)
    scale = tl.load(scales + stacked * GROUPS + groups, columns < K, 0)

    if DECODER == "mxfp4":
        weights = _e2m1(codes) * _spread(
            (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True), BLOCK
        )
    elif DECODER == "nvfp4":
        weights = _e2m1(codes) * _spread(_e4m3(scale.to(tl.int32)), BLOCK)
    else:
        if zeros is None:
            codes -= 8
        else:
            eights = index * ((N + 7) // 8) + rows // 8
            words = tl.load(zeros + eights * GROUPS + groups, columns < K, 0)
            codes -= _spread((words >> (rows % 8 * 4).to(tl.int32)) & 0xF, BLOCK)
        weights = codes.to(tl.float32) * _spread(scale.to(tl.float32), BLOCK)
    return narrow(weights, dtype)


@triton.jit
def _spread(runs: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Repeats each column of [n, runs], to make [n, BLOCK]."""
    ROWS: tl.constexpr = runs.shape[0]
    COUNT: tl.constexpr = runs.shape[1]
    repeated = tl.broadcast_to(runs[:, :, None], [ROWS, COUNT, BLOCK // COUNT])
    return tl.reshape(repeated, [ROWS, BLOCK])


@triton.jit
def _e2m1(codes: tl.tensor) -> tl.tensor:
    return _from_fp16_bits((codes & 8) << 12 | (codes & 7) << 9) * 2.0**14


@triton.jit
def _e4m3(codes: tl.tensor) -> tl.tensor:
    size = tl.where((codes & 0x7F) == 0x7F, 0x7E00, (codes & 0x7F) << 7)
    return _from_fp16_bits((codes & 0x80) << 8 | size) * 2.0**8


@triton.jit
def _from_fp16_bits(bits: tl.tensor) -> tl.tensor:
    """A narrower float, set into an fp16, is its value times a power of two, subnormals too."""
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
