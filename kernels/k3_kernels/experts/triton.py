"""Runs the experts: sorts the choices, multiplies by gate and up, then by down, and sums."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from k3_kernels.activation import Activation
from k3_kernels.experts import Expert, Matrix
from k3_kernels.experts.triton_loading import load_stack
from k3_kernels.experts.triton_matmul import multiply_tiles
from k3_kernels.experts.triton_sort import sort_choices
from k3_kernels.formats.triton import arguments, block_columns, flatten
from k3_kernels.library import library_op
from k3_kernels.triton_layout import rows
from k3_kernels.triton_numerics import store
from k3_kernels.triton_runtime import current_gpu

_SUM_BLOCK = tl.constexpr(1024)
# Up to this many tokens for an expert, on average, wide tiles would be mostly padding.
_FEW_TOKENS = 16


class PackedExperts(NamedTuple):
    """A layer's experts on the GPU, as [E, rows, stored columns]. MXFP4 is in panels' order."""

    gate_up: Matrix  # an expert's gate rows, then its up rows
    down: Matrix
    total: int  # the experts that tokens choose among, other ranks' included


def pack_experts(
    experts: Sequence[Expert], device: torch.device, total: int | None = None
) -> PackedExperts:
    return PackedExperts(
        gate_up=load_stack([(expert.gate, expert.up) for expert in experts], device),
        down=load_stack([(expert.down,) for expert in experts], device),
        total=total or len(experts),
    )


def run_experts(
    x: Tensor, experts: PackedExperts, ids: Tensor, weights: Tensor, activation: Activation
) -> Tensor:
    out = x.new_empty(x.shape)
    choices = (ids.to(torch.int32).contiguous(), weights.contiguous())
    caps = (activation.gate_cap, activation.up_cap)
    _launch(
        out, x, *flatten(experts.gate_up), *flatten(experts.down), experts.total, *choices, *caps
    )
    return out


@library_op("triton_experts", mutates=("out",))
def _launch(
    out: Tensor,
    x: Tensor,
    gate_up: Sequence[Tensor | None],
    gate_up_decoder: str,
    gate_up_group_size: int,
    down: Sequence[Tensor | None],
    down_decoder: str,
    down_group_size: int,
    total_experts: int,
    ids: Tensor,
    weights: Tensor,
    gate_cap: float | None,
    up_cap: float | None,
) -> None:
    (tokens, width), top_k = x.shape, ids.shape[1]
    first = arguments(gate_up, gate_up_decoder, gate_up_group_size)
    second = arguments(down, down_decoder, down_group_size)
    experts, inner = len(first["values"]), first["values"].shape[1] // 2
    if tokens == 0:
        return
    launch = "experts_few" if ids.numel() <= _FEW_TOKENS * total_experts else "experts_many"
    sizes = current_gpu().tiles(launch, torch.promote_types(x.dtype, first["values"].dtype))
    tiles = sort_choices(ids, experts, sizes["tokens"])

    def multiply(
        source: Tensor, weight: dict[str, Any], outputs: int, choice_weights: Tensor | None
    ) -> Tensor:
        product = x.new_empty(ids.numel(), outputs)
        multiply_tiles[(len(tiles.experts) * triton.cdiv(outputs, sizes["outputs"]),)](
            **weight,
            out=product,
            x=rows(source),
            tiles=tiles,
            choice_weights=choice_weights,
            CHOICES_PER_ROW=ids.numel() // len(source),
            GATE_CAP=gate_cap,
            UP_CAP=up_cap,
            N=outputs,
            K=source.shape[1],
            TILE=sizes["tokens"],
            BLOCK_N=sizes["outputs"],
            BLOCK_K=block_columns(weight, sizes["inputs"]),
            num_warps=sizes["warps"],
            num_stages=sizes["stages"],
        )
        return product

    hidden = multiply(x, first, inner, None)
    terms = multiply(hidden, second, width, weights)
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
