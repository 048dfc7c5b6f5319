"""One tile of choices times one block of its expert's rows.

The weights are the product's left operand. Tensor cores take that one from registers, where MXFP4
is decoded, and want 64 rows of it, while a decode step has only a few tokens for each expert.
"""

import triton
import triton.language as tl

from k3_kernels.activation.triton import gated
from k3_kernels.experts import mxfp4
from k3_kernels.experts.triton_sort import Tiles
from k3_kernels.triton_layout import Rows
from k3_kernels.triton_numerics import INTERPRETED, dot, narrow, store

_GROUP = tl.constexpr(mxfp4.GROUP_SIZE)


@triton.jit
def multiply_tiles(
    out: tl.tensor,
    x: Rows,
    values: tl.tensor,
    scales: tl.tensor,
    tiles: Tiles,
    choice_weights: tl.tensor,
    CHOICES_PER_ROW: tl.constexpr,
    GATE_CAP: tl.constexpr,
    UP_CAP: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Write `out` [choices, N], from row `choice // CHOICES_PER_ROW` of x.

    With `choice_weights`, this is the weighted down projection. With None, an expert has 2N rows,
    gate then up, and the result is their activation.
    """
    BLOCKS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    tile = tl.program_id(0) // BLOCKS
    if tile >= tl.load(tiles.used):
        return
    expert = tl.load(tiles.experts + tile).to(tl.int64)
    choices = tl.load(tiles.choices + tile * TILE + tl.arange(0, TILE)).to(tl.int64)[None, :]
    outputs = tl.program_id(0) % BLOCKS * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    x_rows = x.base + choices // CHOICES_PER_ROW * x.stride

    # Rows past the end wrap around, which spares the weights a mask. Their results are dropped.
    weight_rows = expert * (2 * N if choice_weights is None else N) + outputs % N
    total = tl.zeros([BLOCK_N, TILE], tl.float32)
    up = tl.zeros([BLOCK_N, TILE], tl.float32)
    for first in range(0, K, BLOCK_K):
        inputs = first + tl.arange(0, BLOCK_K)[:, None]
        block = tl.load(x_rows + inputs, (choices >= 0) & (inputs < K), 0.0)
        total = _accumulate(total, values, scales, weight_rows, first, block, K)
        if choice_weights is None:
            up = _accumulate(up, values, scales, weight_rows + N, first, block, K)

    if choice_weights is None:
        total = gated(total, up, GATE_CAP, UP_CAP)
    else:
        total *= tl.load(choice_weights + choices, choices >= 0, 0.0)
    store(out + choices * N + outputs, total, (choices >= 0) & (outputs < N))


@triton.jit
def _accumulate(
    total: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    weight_rows: tl.tensor,
    first: tl.tensor,
    x: tl.tensor,
    K: tl.constexpr,
) -> tl.tensor:
    BLOCK_K: tl.constexpr = x.shape[0]
    if scales is None:
        weights = _load_columns(values, weight_rows, first, K, BLOCK_K)
        total = dot(narrow(weights, x.dtype), x, total)
    else:
        codes = _load_columns(values, weight_rows, first // 2, K // 2, BLOCK_K // 2)
        exponents = _load_columns(
            scales, weight_rows, first // _GROUP, K // _GROUP, BLOCK_K // _GROUP
        )
        if x.dtype == tl.bfloat16 and not INTERPRETED:
            total = tl.dot_scaled(codes, exponents, "e2m1", x, None, "bf16", total, fast_math=True)
        else:
            total = dot(narrow(_decode(codes, exponents), x.dtype), x, total)
    return total


@triton.jit
def _load_columns(
    matrix: tl.tensor, rows: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    columns = tl.multiple_of(first, BLOCK) + tl.arange(0, BLOCK)[None, :]
    if WIDTH // BLOCK * BLOCK == WIDTH:
        block = tl.load(matrix + rows * WIDTH + columns)
    else:
        block = tl.load(matrix + rows * WIDTH + columns, columns < WIDTH, 0.0)
    return block


@triton.jit
def _decode(codes: tl.tensor, exponents: tl.tensor) -> tl.tensor:
    """fp32 from MXFP4. Placed in an fp16, a code's bits give its value times 2**-14."""
    nibbles = tl.interleave(codes & 0xF, codes >> 4).to(tl.uint16)
    halves = ((nibbles & 8) << 12 | (nibbles & 7) << 9).to(tl.float16, bitcast=True)
    factors = (exponents.to(tl.uint32) << 23).to(tl.float32, bitcast=True)
    groups = tl.reshape(halves.to(tl.float32) * 2.0**14, [codes.shape[0], factors.shape[1], _GROUP])
    return tl.reshape(groups * factors[:, :, None], nibbles.shape)
