"""Multiplies each head by its own small matrix, and applies the output gate."""

import triton
import triton.language as tl
from torch import Tensor

from k3_kernels.triton_layout import Rows, Stack, rows, stack
from k3_kernels.triton_numerics import dot, narrow, sigmoid, store

_BLOCK_T, _BLOCK_N = tl.constexpr(16), tl.constexpr(64)


def project_heads(out: Tensor, x: Tensor, weight: Tensor, gate: Tensor | None = None) -> None:
    """Fills a dense out [T, H, N] with x [T, H, K] @ weight [H, K, N] ⊙ sigmoid(gate [T, H·N])."""
    tokens, heads, outputs = out.shape
    grid = triton.cdiv(tokens, _BLOCK_T.value), triton.cdiv(outputs, _BLOCK_N.value), heads
    _project_heads[grid](
        out=out,
        x=stack(x),
        weight=weight,
        gate=rows(gate),
        tokens=tokens,
        HEAD_STRIDE=weight.stride(0),
        K_STRIDE=weight.stride(1),
        N_STRIDE=weight.stride(2),
        H=heads,
        K=weight.shape[1],
        N=outputs,
        BLOCK_K=128 // x.element_size(),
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
    BLOCK_K: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * _BLOCK_T + tl.arange(0, _BLOCK_T)[:, None]
    outputs = tl.program_id(1) * _BLOCK_N + tl.arange(0, _BLOCK_N)[None, :]
    head = tl.program_id(2).to(tl.int64)
    x_rows = x.base + token * x.outer_stride + head * x.stride
    weight += head * HEAD_STRIDE + outputs * N_STRIDE

    total = tl.zeros([_BLOCK_T, _BLOCK_N], tl.float32)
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
