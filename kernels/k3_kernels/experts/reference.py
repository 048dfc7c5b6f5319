from collections.abc import Sequence

import torch
from torch import Tensor

from k3_kernels.activation import Activation
from k3_kernels.activation.reference import activate
from k3_kernels.experts import Expert, Matrix
from k3_kernels.linear.reference import linear


def pack_experts(
    experts: Sequence[Expert], device: torch.device, total: int | None = None
) -> list[Expert]:
    return [Expert(*(matrix.to(device) for matrix in expert)) for expert in experts]


def run_experts(
    x: Tensor, experts: list[Expert], ids: Tensor, weights: Tensor, activation: Activation
) -> Tensor:
    out = torch.zeros_like(x, dtype=torch.float32)
    for index in ids.unique().tolist():
        if 0 <= index < len(experts):
            gate, up, down = map(Matrix.decode, experts[index])
            tokens, choices = (ids == index).nonzero(as_tuple=True)
            inner = activate(linear(x[tokens], gate), linear(x[tokens], up), activation)
            out[tokens] += weights[tokens, choices, None] * linear(inner, down, torch.float32)
    return out.to(x.dtype)
