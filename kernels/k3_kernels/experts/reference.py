from collections.abc import Sequence

import torch
from torch import Tensor

from k3_kernels.activation import Activation
from k3_kernels.activation.reference import activate
from k3_kernels.experts import Expert, Matrix
from k3_kernels.linear.int4 import has_integer_product, round_activations
from k3_kernels.linear.reference import linear


def pack_experts(
    experts: Sequence[Expert], device: torch.device, total: int | None = None
) -> list[Expert]:
    return [Expert(*(matrix.to(device) for matrix in expert)) for expert in experts]


def run_experts(
    x: Tensor,
    experts: list[Expert],
    ids: Tensor,
    weights: Tensor,
    activation: Activation,
    *,
    integer: bool = False,
) -> Tensor:
    """Runs the experts. With `integer`, what some formats multiply is rounded to 8 bits."""

    def project(inputs: Tensor, matrix: Matrix, dtype: torch.dtype | None = None) -> Tensor:
        rounds = integer and has_integer_product(matrix)
        return linear(round_activations(inputs) if rounds else inputs, matrix, dtype)

    out = torch.zeros_like(x, dtype=torch.float32)
    for index in ids.unique().tolist():
        if 0 <= index < len(experts):
            gate, up, down = experts[index]
            tokens, choices = (ids == index).nonzero(as_tuple=True)
            inner = activate(project(x[tokens], gate), project(x[tokens], up), activation)
            out[tokens] += weights[tokens, choices, None] * project(inner, down, torch.float32)
    return out.to(x.dtype)
