"""Multiplies by a packed weight. As for experts, it is the left operand, decoded in registers."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from k3_kernels.formats import Matrix
from k3_kernels.formats.triton import arguments, block_columns, flatten, load_block
from k3_kernels.library import library_op
from k3_kernels.triton_layout import Rows, rows
from k3_kernels.triton_numerics import dot, store
from k3_kernels.triton_runtime import current_gpu

_FEW_TOKENS = 32


def linear_packed(x: Tensor, weight: Matrix, out_dtype: torch.dtype) -> Tensor:
    outputs, columns = weight.shape
    if x.shape[1] != columns:
        raise ValueError(f"x has {x.shape[1]} columns, but the weight has {columns}")
    out = x.new_empty(len(x), outputs, dtype=out_dtype)
    _launch(out, x, *flatten(weight))
    return out


@library_op("triton_linear_packed", mutates=("out",))
def _launch(
    out: Tensor, x: Tensor, parts: Sequence[Tensor | None], decoder: str, group_size: int
) -> None:
    tokens, outputs = out.shape
    if tokens == 0:
        return
    sizes = current_gpu().tiles("experts_few" if tokens <= _FEW_TOKENS else "experts_many", x.dtype)
    grid = triton.cdiv(tokens, sizes["tokens"]), triton.cdiv(outputs, sizes["outputs"])
    weight = arguments(parts, decoder, group_size)
    multiply_packed[grid](
        **weight,
        out=out,
        x=rows(x),
        count=tokens,
        N=outputs,
        K=x.shape[1],
        TILE=sizes["tokens"],
        BLOCK_N=sizes["outputs"],
        BLOCK_K=block_columns(weight, sizes["inputs"]),
        num_warps=sizes["warps"],
        num_stages=sizes["stages"],
    )


@triton.jit(do_not_specialize=["count"])
def multiply_packed(
    out: tl.tensor,
    x: Rows,
    count: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    column_groups: tl.tensor,
    divisors: tl.tensor,
    DECODER: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    tokens = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)[None, :]
    outputs = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    dtype: tl.constexpr = x.base.dtype.element_ty
    total = tl.zeros([BLOCK_N, TILE], tl.float32)
    for first in range(0, K, BLOCK_K):
        columns = first + tl.arange(0, BLOCK_K)[:, None]
        inputs = tl.load(
            x.base + tokens * x.stride + columns, (tokens < count) & (columns < K), 0.0
        )
        # Rows past the end wrap around, which spares the weights a mask.
        weights = load_block(
            values, scales, zeros, column_groups, 0, outputs % N, first,
            DECODER, GROUP_SIZE, GROUPS, N, K, BLOCK_K, dtype,
        )  # fmt: skip
        total = dot(weights, inputs, total)
    if divisors is not None:
        total /= tl.load(divisors)
    store(out + tokens * N + outputs, total, (tokens < count) & (outputs < N))
