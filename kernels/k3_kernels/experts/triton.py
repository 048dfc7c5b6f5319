"""Runs the experts: sorts the choices, multiplies by gate and up, then by down, and sums."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from k3_kernels.activation import Activation
from k3_kernels.experts import Expert, Matrix
from k3_kernels.experts.triton_matmul import multiply_tiles
from k3_kernels.experts.triton_mxfp4 import to_panels
from k3_kernels.experts.triton_sort import sort_choices
from k3_kernels.library import library_op
from k3_kernels.triton_layout import rows
from k3_kernels.triton_numerics import store
from k3_kernels.triton_runtime import current_gpu

_SUM_BLOCK = tl.constexpr(1024)


class PackedExperts(NamedTuple):
    """A layer's experts on the GPU: [E, rows, columns], or in MXFP4, E stacks of panels."""

    gate_up: Matrix  # an expert's gate rows, then its up rows
    down: Matrix


class _Blocks(NamedTuple):
    tile: int
    outputs: int
    dense_inputs: int
    warps: int
    stages: int


def pack_experts(experts: Sequence[Expert], device: torch.device) -> PackedExperts:
    return PackedExperts(
        gate_up=_stack([(expert.gate, expert.up) for expert in experts], device),
        down=_stack([(expert.down,) for expert in experts], device),
    )


def _stack(experts: Sequence[Sequence[Matrix]], device: torch.device) -> Matrix:
    """Joins each expert's matrices by rows. One moves at a time, so a layer is never held twice."""
    stacks: list[Tensor] = []
    for index, matrices in enumerate(experts):
        parts = [torch.cat([matrix.values.to(device) for matrix in matrices])]
        if scales := [matrix.scales.to(device) for matrix in matrices if matrix.scales is not None]:
            parts = list(to_panels(parts[0], torch.cat(scales)))
        stacks = stacks or [part.new_empty(len(experts), *part.shape) for part in parts]
        for whole, part in zip(stacks, parts, strict=True):
            whole[index] = part
    return Matrix(*stacks)


def run_experts(
    x: Tensor, experts: PackedExperts, ids: Tensor, weights: Tensor, activation: Activation
) -> Tensor:
    out = x.new_empty(x.shape)
    choices = (ids.to(torch.int32).contiguous(), weights.contiguous())
    caps = (activation.gate_cap, activation.up_cap)
    _launch(out, x, *experts.gate_up, *experts.down, *choices, *caps)
    return out


def _choose_blocks(x: Tensor, values: Tensor, choices_per_expert: float) -> _Blocks:
    if torch.float32 in (x.dtype, values.dtype):
        return _Blocks(tile=16, outputs=64, dense_inputs=32, warps=4, stages=2)
    stages = 4 if current_gpu().is_roomy else 2
    if choices_per_expert <= 16:
        return _Blocks(tile=16, outputs=64, dense_inputs=64, warps=4, stages=stages)
    return _Blocks(tile=64, outputs=128, dense_inputs=64, warps=8, stages=stages)


@library_op("triton_experts", mutates=("out",))
def _launch(
    out: Tensor,
    x: Tensor,
    gate_up: Tensor,
    gate_up_scales: Tensor | None,
    down: Tensor,
    down_scales: Tensor | None,
    ids: Tensor,
    weights: Tensor,
    gate_cap: float | None,
    up_cap: float | None,
) -> None:
    (tokens, width), top_k = x.shape, ids.shape[1]
    experts, inner = len(gate_up), gate_up.shape[-2] // 2
    if tokens == 0:
        return
    blocks = _choose_blocks(x, gate_up, ids.numel() / experts)
    tiles = sort_choices(ids, experts, blocks.tile)

    def multiply(
        source: Tensor, matrix: Matrix, outputs: int, choice_weights: Tensor | None
    ) -> Tensor:
        product = x.new_empty(ids.numel(), outputs)
        multiply_tiles[(len(tiles.experts) * triton.cdiv(outputs, blocks.outputs),)](
            **matrix._asdict(),
            out=product,
            x=rows(source),
            tiles=tiles,
            choice_weights=choice_weights,
            CHOICES_PER_ROW=ids.numel() // len(source),
            GATE_CAP=gate_cap,
            UP_CAP=up_cap,
            N=outputs,
            K=source.shape[1],
            TILE=blocks.tile,
            BLOCK_N=blocks.outputs,
            BLOCK_K=blocks.dense_inputs,
            num_warps=blocks.warps,
            num_stages=blocks.stages,
        )
        return product

    hidden = multiply(x, Matrix(gate_up, gate_up_scales), inner, None)
    terms = multiply(hidden, Matrix(down, down_scales), width, weights)
    _sum_choices[(tokens, triton.cdiv(width, _SUM_BLOCK.value))](
        out=out, terms=terms, ids=ids, EXPERTS=experts, TOP_K=top_k, WIDTH=width
    )


@triton.jit
def _sum_choices(
    out: tl.tensor,
    terms: tl.tensor,
    ids: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * _SUM_BLOCK + tl.arange(0, _SUM_BLOCK)
    total = tl.zeros([_SUM_BLOCK], tl.float32)
    for rank in tl.static_range(TOP_K):
        choice = token * TOP_K + rank
        expert = tl.load(ids + choice)
        written = (expert >= 0) & (expert < EXPERTS) & (columns < WIDTH)
        total += tl.load(terms + choice * WIDTH + columns, written, 0.0).to(tl.float32)
    store(out + token * WIDTH + columns, total, columns < WIDTH)
