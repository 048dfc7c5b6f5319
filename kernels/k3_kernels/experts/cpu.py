from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from k3_kernels.activation import Activation
from k3_kernels.activation.cpu import caps
from k3_kernels.cpu_runtime import DTYPE_CODES, FLOATS, launch, require
from k3_kernels.experts import Expert, Matrix
from k3_kernels.experts.mxfp4 import GROUP_SIZE
from k3_kernels.library import library_op


@dataclass(frozen=True, slots=True)
class PackedExperts:
    """Where each matrix lies. No weight is read or copied to make this."""

    addresses: Tensor  # int64 [E, 3, 4]: address and row stride of the values, then of the scales
    dtype: torch.dtype
    width: int
    inner: int
    owners: tuple[Expert, ...]  # keeps the addresses valid


def pack_experts(experts: Sequence[Expert], device: torch.device) -> PackedExperts:
    if not experts:
        raise ValueError("there must be at least one expert")
    first = experts[0]
    require("expert 0's gate", first.gate.values, [None, None], [*FLOATS, torch.uint8])
    dtype, inner, width = first.gate.values.dtype, len(first.gate.values), len(first.down.values)
    if dtype == torch.uint8 and (width % GROUP_SIZE or inner % GROUP_SIZE):
        raise ValueError(f"MXFP4 experts of {inner} by {width} do not fill groups of {GROUP_SIZE}")

    shapes = ((inner, width), (inner, width), (width, inner))
    entries = [
        _locate(f"expert {index}'s {role}", matrix, dtype, *shape)
        for index, expert in enumerate(experts)
        for role, matrix, shape in zip(Expert._fields, expert, shapes, strict=True)
    ]
    addresses = torch.tensor(entries, dtype=torch.int64, device="cpu").view(-1, 3, 4)
    return PackedExperts(addresses, dtype, width, inner, tuple(experts))


def run_experts(
    x: Tensor, experts: PackedExperts, ids: Tensor, weights: Tensor, activation: Activation
) -> Tensor:
    require("x", x, [None, experts.width], FLOATS)
    require("ids", ids, [x.shape[0], None], [torch.int32], dense=0)
    require("weights", weights, ids.shape, [torch.float32], dense=0)
    out = x.new_empty(x.shape)
    dtype = DTYPE_CODES[experts.dtype]
    _experts(out, x, ids, weights, experts.addresses, dtype, experts.inner, *caps(activation))
    return out


def _locate(
    name: str, matrix: Matrix, dtype: torch.dtype, rows: int, columns: int
) -> tuple[int, int, int, int]:
    values, scales = matrix
    if (scales is not None) != (dtype == torch.uint8):
        raise ValueError(f"{name} must have scales if the experts are MXFP4, and only then")
    if scales is None:
        require(name, values, (rows, columns), (dtype,))
        return values.data_ptr(), values.stride(0) * values.element_size(), 0, 0
    require(name, values, (rows, columns // 2), (dtype,))
    require(f"{name} scales", scales, (rows, columns // GROUP_SIZE), (dtype,))
    return values.data_ptr(), values.stride(0), scales.data_ptr(), scales.stride(0)


@library_op("cpu_experts", mutates=("out",))
def _experts(
    out: Tensor,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    addresses: Tensor,
    dtype: int,
    inner: int,
    gate_cap: float,
    up_cap: float,
) -> None:
    launch("experts", out, x, ids, weights, addresses, dtype, inner, gate_cap, up_cap)
