"""Multiplies a tile of the tokens that chose one expert by a block of that expert's rows.

The weights are the product's left operand. Tensor cores take that one from registers, where it is
decoded, and want 64 rows of it, while a decode step has only a few tokens for each expert.
"""

import triton
import triton.language as tl

from k3_kernels.activation.triton import gated
from k3_kernels.experts.triton_mxfp4 import (
    GROUP,
    PANEL,
    load_narrow_panel,
    load_panel,
)
from k3_kernels.experts.triton_sort import SortedChoices
from k3_kernels.formats.triton import load_block
from k3_kernels.triton_layout import Rows
from k3_kernels.triton_numerics import dot, narrow, store


@triton.jit
def multiply_tiles(
    out: tl.tensor,
    x: Rows,
    values: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    column_groups: tl.tensor,
    divisors: tl.tensor,
    tiles: SortedChoices,
    choice_weights: tl.tensor,
    DECODER: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    CHOICES_PER_ROW: tl.constexpr,
    GATE_CAP: tl.constexpr,
    UP_CAP: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Writes `out` [choices, N], from row `choice // CHOICES_PER_ROW` of x.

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
    dtype: tl.constexpr = x.base.dtype.element_ty

    ROWS: tl.constexpr = 2 * N if choice_weights is None else N
    # Rows past the end wrap around, which spares the weights a mask. Their results are dropped.
    rows = outputs % N
    total = tl.zeros([BLOCK_N, TILE], tl.float32)
    up = tl.zeros([BLOCK_N, TILE], tl.float32)
    if scales is None:
        weights = values + (expert * ROWS + rows) * K
        for first in range(0, K, BLOCK_K):
            columns = first + tl.arange(0, BLOCK_K)[None, :]
            inputs = _load_inputs(x_rows, choices, first, K, BLOCK_K)
            total = dot(narrow(tl.load(weights + columns, columns < K, 0.0), dtype), inputs, total)
            if choice_weights is None:
                up_weights = tl.load(weights + N * K + columns, columns < K, 0.0)
                up = dot(narrow(up_weights, dtype), inputs, up)
    elif DECODER != "mxfp4":
        index = expert * (ROWS // N)
        for first in range(0, K, BLOCK_K):
            inputs = _load_inputs(x_rows, choices, first, K, BLOCK_K)
            weights = load_block(
                values, scales, zeros, column_groups, index, rows, first,
                DECODER, GROUP_SIZE, GROUPS, N, K, BLOCK_K, dtype,
            )  # fmt: skip
            total = dot(weights, inputs, total)
            if choice_weights is None:
                up_weights = load_block(
                    values, scales, zeros, column_groups, index + 1, rows, first,
                    DECODER, GROUP_SIZE, GROUPS, N, K, BLOCK_K, dtype,
                )  # fmt: skip
                up = dot(up_weights, inputs, up)
        if divisors is not None:
            total /= tl.load(divisors + index)
            if choice_weights is None:
                up /= tl.load(divisors + index + 1)
    else:
        values += expert * (ROWS * K // 2)
        scales += expert * (ROWS * K // GROUP)
        for panel in range(K // PANEL):
            inputs = _load_inputs(x_rows, choices, panel * PANEL, K, PANEL)
            places = panel * ROWS + rows
            total = dot(load_panel(values, scales, places, dtype), inputs, total)
            if choice_weights is None:
                up = dot(load_panel(values, scales, places + N, dtype), inputs, up)
        for leftover in tl.static_range(K // PANEL * 4, K // GROUP):
            inputs = _load_inputs(x_rows, choices, leftover * GROUP, K, GROUP)
            narrow_rows = leftover * ROWS + rows
            total = dot(load_narrow_panel(values, scales, narrow_rows, dtype), inputs, total)
            if choice_weights is None:
                up = dot(load_narrow_panel(values, scales, narrow_rows + N, dtype), inputs, up)

    if choice_weights is None:
        total = gated(total, up, GATE_CAP, UP_CAP)
    else:
        total *= tl.load(choice_weights + choices, choices >= 0, 0.0)
    store(out + choices * N + outputs, total, (choices >= 0) & (outputs < N))


@triton.jit
def _load_inputs(
    x_rows: tl.tensor, choices: tl.tensor, first: tl.tensor, K: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    columns = first + tl.arange(0, BLOCK)[:, None]
    return tl.load(x_rows + columns, (choices >= 0) & (columns < K), 0.0)
