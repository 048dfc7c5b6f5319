"""Turns a rank's checkpoint tensors into the projections and norms that layers are made of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from k3_kernels.formats import Matrix
from k3_kernels.kernel_set import KernelSet
from k3_kernels.linear import Weight
from k3_kernels.linear.rounded import Rounded
from k3_kernels.pages import prefer_huge_pages
from k3_plugin.errors import K3Error
from k3_plugin.model.config import K3Config
from k3_plugin.model.parallel import Collectives, Placement

# Keeps every row of a joined projection's output aligned for vector loads.
_ROW_ALIGNMENT = 16


@dataclass(frozen=True)
class Source:
    """Supplies a layer's constructor with weights and kernels, so no layer is ever half loaded."""

    config: K3Config
    placement: Placement
    collectives: Collectives
    kernels: KernelSet
    device: torch.device
    dtype: torch.dtype
    read: Callable[[str], Tensor | Matrix]
    prefix: str = ""
    # Gives a weight in place of the stored one, if `K3_PROJECTIONS` rounds it.
    rounded: Callable[[str], Rounded | None] | None = None

    def __post_init__(self) -> None:
        if self.rounded and not self.maps_weights:
            raise K3Error(
                f"Rounded projections run only on a CPU, with the cpu or reference kernels, not "
                f"with {self.kernels.name} on {self.device}. Turn them off."
            )

    def under(self, name: str) -> "Source":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def stored(self, name: str) -> Tensor:
        """Reads a tensor. One that is packed is decoded, for an op that takes only floats."""
        tensor = self.read(self.prefix + name)
        return tensor.decode() if isinstance(tensor, Matrix) else tensor

    def fp32(self, name: str) -> Tensor:
        return self.stored(name).to(self.device, torch.float32).contiguous()

    def matrix(self, name: str) -> Tensor:
        return self._placed(self.stored(f"{name}.weight"))

    def expert_matrix(self, name: str) -> Matrix:
        """Reads a matrix for `pack_experts`, which moves it to the device itself."""
        weight = self.read(f"{self.prefix}{name}.weight")
        if isinstance(weight, Matrix):
            return weight
        return Matrix(weight if self.maps_weights else weight.to(self.dtype))

    def dense_matrix(self, name: str) -> Tensor | Matrix:
        """Reads a weight that every step multiplies by, and asks for huge pages under it."""
        weight = self.read(f"{self.prefix}{name}.weight")
        if self.maps_weights:
            prefer_huge_pages(weight.values if isinstance(weight, Matrix) else weight)
            return weight
        if isinstance(weight, Matrix):
            # Triton's interpreter writes every argument back, which a mapped one would not survive.
            return weight.map(lambda part: part.to(self.device, copy=True).contiguous())
        return self._placed(weight)

    def weight(self, name: str) -> Weight:
        """Reads what `kernels.linear` is to multiply by: a `dense_matrix`, or its rounding."""
        rounded = self.rounded(f"{self.prefix}{name}.weight") if self.rounded else None
        return rounded or self.dense_matrix(name)

    def linear(self, name: str) -> Callable[[Tensor], Tensor]:
        return partial(self.kernels.linear, weight=self.weight(name))

    def linears(self, *names: str) -> Callable[[Tensor], Sequence[Tensor]]:
        """Reads several projections of one input, which are joined into one product if they can."""
        if together := self.kernels.linears:
            mapped = [self.weight(name) for name in names]
            return lambda x: together(x, mapped)
        if self.maps_weights:
            products = [self.linear(name) for name in names]
            return lambda x: [product(x) for product in products]
        linear, stored = self.kernels.linear, [self.dense_matrix(name) for name in names]
        weights = [weight for weight in stored if isinstance(weight, Tensor)]
        if len(weights) < len(stored):  # packed ones may differ in format
            return lambda x: [linear(x, weight) for weight in stored]
        sizes = [len(weight) for weight in weights]
        padding = weights[0].new_zeros(-sum(sizes) % _ROW_ALIGNMENT, weights[0].shape[1])
        joined = torch.cat([*weights, padding])
        sizes.append(len(padding))
        return lambda x: linear(x, joined).split(sizes, dim=1)[:-1]

    def joiner(self, columns: int) -> Callable[[Tensor], Tensor]:
        """Completes the output of a projection that `Placement.common` may have split."""
        if self.placement.common(columns).ranks == 1:
            return lambda x: x
        assert self.collectives.shared
        return partial(self.collectives.shared.gather_columns, columns=columns)

    def common_linear(self, name: str, columns: int) -> Callable[[Tensor], Tensor]:
        product, join = self.linear(name), self.joiner(columns)
        return lambda x: join(product(x))

    def norm(self, name: str, eps: float) -> Callable[[Tensor], Tensor]:
        rms_norm, weight = self.kernels.rms_norm, self.fp32(f"{name}.weight")
        return lambda x: rms_norm(x, weight, eps)

    def _placed(self, weight: Tensor) -> Tensor:
        return weight if self.maps_weights else weight.to(self.device, self.dtype).contiguous()

    @property
    def maps_weights(self) -> bool:
        return self.device.type == "cpu" and self.kernels.name != "triton"
