from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, UntypedStorage

from k3_kernels.activation import Activation
from k3_kernels.activation.cpu import caps
from k3_kernels.cpu_runtime import FLOATS, launch, require
from k3_kernels.experts import EarlyRouter, Expert
from k3_kernels.experts.paging import Pager, open_pager
from k3_kernels.formats.cpu import Description, check, describe
from k3_kernels.library import library_op


@dataclass(frozen=True, slots=True)
class PackedExperts:
    """The address of each expert's matrices. Building it reads and copies no weight."""

    addresses: Tensor  # int64 [E, 3, fields]: a `Description` of each
    width: int
    inner: int
    owners: frozenset[UntypedStorage]  # keeps the addresses valid
    pager: Pager | None  # if the experts are mapped from files

    def read_ahead(self, ids: Tensor) -> None:
        if self.pager:
            self.pager.read_ahead(ids)

    def guess(self, x: Tensor, router: EarlyRouter) -> None:
        if self.pager:
            self.pager.guess(x, router)


def pack_experts(
    experts: Sequence[Expert], device: torch.device, total: int | None = None
) -> PackedExperts:
    if not experts:
        raise ValueError("there must be at least one expert")
    first = experts[0]
    require("expert 0's gate", first.gate.values, [None, None], [*FLOATS, torch.uint8])
    inner, width = len(first.gate.values), len(first.down.values)

    roles = (first.gate, inner, width), (first.gate, inner, width), (first.down, width, inner)
    for index, expert in enumerate(experts):
        for role, matrix, (like, *shape) in zip(Expert._fields, expert, roles, strict=True):
            name = f"expert {index}'s {role}"
            check(name, matrix, *shape)
            if matrix.format != like.format or matrix.values.dtype != like.values.dtype:
                raise ValueError(
                    f"{name} must be {like.format or like.values.dtype}, as others are"
                )
    entries = [[describe(matrix) for matrix in expert] for expert in experts]
    addresses = torch.tensor(entries, dtype=torch.int64, device="cpu")
    parts = (part for expert in experts for matrix in expert for part in matrix.tensors())
    owners = frozenset(part.untyped_storage() for part in parts)
    pager = open_pager(_extents(addresses, first))
    return PackedExperts(addresses, width, inner, owners, pager)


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
    settings = (experts.inner, invariant, *caps(activation))
    pager = experts.pager.handle if experts.pager else 0
    _experts(totals, x, ids, weights, experts.addresses, pager, *settings)
    return totals.to(x.dtype)


def _extents(addresses: Tensor, sample: Expert) -> Tensor:
    """Returns the start and end address of each tensor of each expert, as int64 [E, parts, 2]."""
    extents = []
    for role, matrix in enumerate(sample):
        for field, part in (
            ("values", matrix.values),
            ("scales", matrix.scales),
            ("zeros", matrix.zeros),
        ):
            if part is not None:
                column = Description._fields.index(field)
                start, stride = addresses[:, role, column], addresses[:, role, column + 1]
                end = start + (len(part) - 1) * stride + part.shape[1] * part.element_size()
                extents.append(torch.stack([start, end], dim=1))
    return torch.stack(extents, dim=1)


@library_op("cpu_experts", mutates=("totals",))
def _experts(
    totals: Tensor,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    addresses: Tensor,
    pager: int,
    inner: int,
    invariant: bool,
    gate_cap: float,
    up_cap: float,
) -> None:
    tensors = (totals, x, ids, weights, addresses)
    launch("experts", *tensors, pager, inner, invariant, gate_cap, up_cap)
