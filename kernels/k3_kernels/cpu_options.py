"""The options of the CPU kernels: the deterministic mode, and rounding."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from k3_kernels.experts import Expert
from k3_kernels.experts import cpu as cpu_experts
from k3_kernels.experts import reference as reference_experts
from k3_kernels.formats.cpu import Description, Encoding
from k3_kernels.formats.mxfp4 import MXFP4
from k3_kernels.kernel_set import KernelSet, KernelsUnavailableError
from k3_kernels.linear import cpu as cpu_linear
from k3_kernels.linear.int4 import has_integer_product
from k3_kernels.linear.rounded import ROUNDINGS, Rounded, Width

_INVARIANT_LINEAR = partial(cpu_linear.linear, invariant=True)


def deterministic(kernels: KernelSet) -> KernelSet:
    """Returns kernels that give a token the same bits in any batch and on any number of threads.

    Only the products need to change for that. Instruction sets still differ from each other.
    """
    if kernels.name != "cpu":
        raise KernelsUnavailableError(
            f"Only the cpu kernels have a deterministic mode, and these are {kernels.description}."
        )
    if is_deterministic(kernels):
        return kernels
    return replace(
        kernels,
        description=f"{kernels.description}, deterministic",
        linear=_INVARIANT_LINEAR,
        linears=partial(cpu_linear.linears, invariant=True),
        run_experts=partial(cpu_experts.run_experts, invariant=True),
    )


def is_deterministic(kernels: KernelSet) -> bool:
    return kernels.linear is _INVARIANT_LINEAR


def quantize(kernels: KernelSet, weight: Tensor, width: Width) -> Rounded:
    """Rounds a weight for `kernels.linear`. Every kernel set gives the same bits."""
    if kernels.name == "cpu":
        return cpu_linear.quantize(weight, width)
    return ROUNDINGS[width].quantize(weight)


def integer_experts(kernels: KernelSet) -> KernelSet:
    """Returns kernels whose experts round their activations to 8 bits, as int4 products do.

    A token's bits then never depend on its batch. Formats with no integer product run as before.
    """
    if kernels.name == "cpu":
        return replace(kernels, pack_experts=_pack_for_integers)
    if kernels.name == "reference":
        return replace(kernels, run_experts=partial(reference_experts.run_experts, integer=True))
    raise KernelsUnavailableError(
        f"Only the cpu and reference kernels have int4 products, and these are "
        f"{kernels.description}."
    )


def _pack_for_integers(
    experts: Sequence[Expert], device: torch.device, total: int | None = None
) -> cpu_experts.PackedExperts:
    packed = cpu_experts.pack_experts(experts, device, total)
    encodings = packed.addresses[..., Description._fields.index("encoding")]
    scale_dtypes = packed.addresses[..., Description._fields.index("scale_dtype")]
    if (scale_dtypes != scale_dtypes[0, [0, 0, 2]]).any():  # gates and ups share their inputs
        raise ValueError("integer products need a layer's experts to have scales of one dtype")
    for role, matrix in enumerate(experts[0]):
        if has_integer_product(matrix):
            is_mxfp4 = matrix.format == MXFP4
            encodings[:, role] = Encoding.INTEGER_MXFP4 if is_mxfp4 else Encoding.INTEGER_INT4
    return packed
