"""The two options of the CPU kernels: the deterministic mode, and int8 weights."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from torch import Tensor

from k3_kernels.experts import cpu as cpu_experts
from k3_kernels.kernel_set import KernelSet, KernelsUnavailableError
from k3_kernels.linear import cpu as cpu_linear
from k3_kernels.linear import int8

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
        run_experts=partial(cpu_experts.run_experts, invariant=True),
    )


def is_deterministic(kernels: KernelSet) -> bool:
    return kernels.linear is _INVARIANT_LINEAR


def int8_product(kernels: KernelSet, weight: Tensor) -> Callable[[Tensor], Tensor]:
    """Rounds `weight` to int8, and returns a function that multiplies by the result.

    It keeps no reference to `weight`, and is deterministic if `kernels` are.
    """
    if kernels.name != "cpu":
        return partial(int8.linear_int8, weight=int8.quantize(weight))
    rounded = cpu_linear.quantize(weight)
    return partial(cpu_linear.linear_int8, weight=rounded, invariant=is_deterministic(kernels))
