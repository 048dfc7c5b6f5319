"""A small matrix product for each head, with the output gate fused."""

import triton
import triton.language as tl
from torch import Tensor

from k3_kernels.triton_layout import Rows, Stack, rows, stack
from k3_kernels.triton_numerics import dot, narrow, sigmoid, store


def project_heads(out: Tensor, x: Tensor, weight: Tensor, gate: Tensor | None = None) -> None:
    """out [T, H, N] = x [T, H, K] @ weight [H, K, N] ⊙ sigmoid(gate [T, H·N]). `out` is dense."""
    tokens, heads, outputs = out.shape
    block_t, block_n, block_k = 16, 64, 128 // x.element_size()
    _project_heads[(triton.cdiv(tokens, block_t), triton.cdiv(outputs, block_n), heads)](
        out,
        stack(x),
        weight,
        None if gate is None else rows(gate),
        tokens,
        *weight.stride(),
        *weight.shape,
        block_t,
        block_k,
        block_n,
    )


@triton.jit(do_not_specialize=["tokens"])
def _project_heads(
    out: tl.tensor,
    x: Stack,
    weight: tl.tensor,
    gate: Rows,
    tokens: tl.int32,
    HEAD_STRIDE: tl.constexpr,
    K_STRIDE: tl.constexpr,
    N_STRIDE: tl.constexpr,
    H: tl.constexpr,
    K: tl.constexpr,
    N: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    outputs = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    head = tl.program_id(2).to(tl.int64)
    x_rows = x.base + token * x.outer_stride + head * x.stride
    weight += head * HEAD_STRIDE + outputs * N_STRIDE

    total = tl.zeros([BLOCK_T, BLOCK_N], tl.float32)
    for first in range(0, K, BLOCK_K):
        inputs = first + tl.arange(0, BLOCK_K)
        a = tl.load(x_rows + inputs[None, :], (token < tokens) & (inputs[None, :] < K), 0.0)
        b = tl.load(weight + inputs[:, None] * K_STRIDE, (inputs[:, None] < K) & (outputs < N), 0.0)
        total = dot(a, narrow(b, a.dtype), total)

    inside = (token < tokens) & (outputs < N)
    if gate is not None:
        opening = tl.load(gate.base + token * gate.stride + head * N + outputs, inside, 0.0)
        total *= sigmoid(opening.to(tl.float32))
    store(out + (token * H + head) * N + outputs, total, inside)
