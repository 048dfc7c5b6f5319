from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, UntypedStorage

from k3_kernels.activation import Activation
from k3_kernels.activation.cpu import caps
from k3_kernels.cpu_runtime import DTYPE_CODES, FLOATS, launch, require
from k3_kernels.experts import Expert, Matrix
from k3_kernels.experts.mxfp4 import GROUP_SIZE
from k3_kernels.experts.paging import Pager, open_pager
from k3_kernels.library import library_op
from k3_kernels.routing import Routing


@dataclass(frozen=True, slots=True)
class PackedExperts:
    """The address of each expert's matrices. Building it reads and copies no weight."""

    addresses: Tensor  # int64 [E, 3, 4]: address and row stride of the values, then of the scales
    dtype: torch.dtype
    width: int
    inner: int
    owners: frozenset[UntypedStorage]  # keeps the addresses valid
    pager: Pager | None  # if the experts are mapped from files

    def read_ahead(self, ids: Tensor) -> None:
        if self.pager:
            self.pager.read_ahead(ids)

    def guess(self, x: Tensor, router: Tensor, bias: Tensor, routing: Routing, first: int) -> None:
        if self.pager:
            self.pager.guess(x, router, bias, routing, first)


def pack_experts(
    experts: Sequence[Expert], device: torch.device, total: int | None = None
) -> PackedExperts:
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
    parts = (part for expert in experts for matrix in expert for part in matrix if part is not None)
    owners = frozenset(part.untyped_storage() for part in parts)
    pager = open_pager(_extents(addresses, first))
    return PackedExperts(addresses, dtype, width, inner, owners, pager)


def run_experts(
    x: Tensor,
    experts: PackedExperts,
    ids: Tensor,
    weights: Tensor,
    activation: Activation,
    *,
    invariant: bool = False,
) -> Tensor:
    """Runs the experts. With `invariant`, a token's bits do not depend on its batch."""
    require("x", x, [None, experts.width], FLOATS)
    require("ids", ids, [x.shape[0], None], [torch.int32], dense=0)
    require("weights", weights, ids.shape, [torch.float32], dense=0)
    totals = x.new_zeros(x.shape, dtype=torch.float32)
    settings = (DTYPE_CODES[experts.dtype], experts.inner, invariant, *caps(activation))
    pager = experts.pager.handle if experts.pager else 0
    _experts(totals, x, ids, weights, experts.addresses, pager, *settings)
    return totals.to(x.dtype)


def _extents(addresses: Tensor, sample: Expert) -> Tensor:
    """Returns the start and end address of each tensor of each expert, as int64 [E, parts, 2]."""
    extents = []
    for role, matrix in enumerate(sample):
        for column, part in zip((0, 2), matrix, strict=True):
            if part is not None:
                start, stride = addresses[:, role, column], addresses[:, role, column + 1]
                end = start + (len(part) - 1) * stride + part.shape[1] * part.element_size()
                extents.append(torch.stack([start, end], dim=1))
    return torch.stack(extents, dim=1)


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


@library_op("cpu_experts", mutates=("totals",))
def _experts(
    totals: Tensor,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    addresses: Tensor,
    pager: int,
    dtype: int,
    inner: int,
    invariant: bool,
    gate_cap: float,
    up_cap: float,
) -> None:
    tensors = (totals, x, ids, weights, addresses)
    launch("experts", *tensors, pager, dtype, inner, invariant, gate_cap, up_cap)
