import torch
from torch import Tensor

from k3_kernels.activation import Activation


def activate(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    a, b = gate.float(), up.float()
    gated = _cap(a, activation.gate_cap) * torch.sigmoid(a) * _cap(b, activation.up_cap)
    return gated.to(gate.dtype)


def _cap(x: Tensor, limit: float | None) -> Tensor:
    return x if limit is None else limit * torch.tanh(x / limit)
