"""Moves a layer's experts to the GPU, many to a copy.

K3 has half a million expert tensors. A copy of each from the mapped checkpoint would make the CPU
wait for the GPU as many times. So they are gathered in pinned memory, from which one batch travels
and is reordered while the CPU gathers the next.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from k3_kernels.experts import Matrix
from k3_kernels.experts.triton_mxfp4 import to_panels
from k3_kernels.formats.mxfp4 import MXFP4

# Reordering a batch takes about four times this much of the GPU's memory.
BATCH_BYTES = 48 * 2**20


def load_stack(experts: Sequence[Sequence[Matrix]], device: torch.device) -> Matrix:
    """Joins each expert's matrices by rows, and stacks the experts: [E, rows, stored columns]."""
    expert_bytes = sum(matrix.values.nbytes for matrix in experts[0])
    count = max(BATCH_BYTES // expert_bytes, 1)
    stacks: list[Tensor] = []
    for first in range(0, len(experts), count):
        parts = _load_batch(experts[first : first + count], device)
        stacks = stacks or [part.new_empty(len(experts), *part.shape[1:]) for part in parts]
        for whole, part in zip(stacks, parts, strict=True):
            whole[first : first + count] = part
    stacked = iter(stacks)
    return experts[0][0].map(lambda _: next(stacked))


def _load_batch(experts: Sequence[Sequence[Matrix]], device: torch.device) -> Sequence[Tensor]:
    matrices = [matrix for expert in experts for matrix in expert]
    parts = [
        _upload(tensors, device).unflatten(0, (len(experts), -1))
        for tensors in zip(*map(Matrix.tensors, matrices), strict=True)
    ]
    return to_panels(*parts) if matrices[0].format == MXFP4 else parts


def _upload(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """Joins tensors by rows. Torch reuses the pinned block only once the copy has left it."""
    first = tensors[0]
    gathered = torch.empty(
        (sum(map(len, tensors)), *first.shape[1:]),
        dtype=first.dtype,
        device=first.device,
        pin_memory=first.is_cpu and device.type == "cuda",
    )
    return torch.cat(list(tensors), out=gathered).to(device, non_blocking=True)
