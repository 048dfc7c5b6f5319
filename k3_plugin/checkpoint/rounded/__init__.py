"""Says which weights `K3_PROJECTIONS` rounds, and to which width."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from logging import Logger
from pathlib import Path
from typing import Literal, NamedTuple

from torch import Tensor

from k3_kernels.cpu_options import quantize
from k3_kernels.formats import Matrix
from k3_kernels.kernel_set import KernelSet
from k3_kernels.linear.rounded import ROUNDINGS, Rounded, Width
from k3_kernels.pages import release
from k3_plugin.checkpoint.layout import TensorSlice

Projections = Literal["exact", "int8", "int4"]

_STAYS_EXACT = re.compile(r"embed_tokens|_res_proj|kv_b_proj|\.gate\.|\.experts\.")
# Narrow matrices that steer a whole layer: KDA's gates, what MLA caches, and K3.1's indexer.
_SENSITIVE = re.compile(r"\.([fg]_[ab]|b)_proj\.|kv_a_proj|\.indexer\.")


class Shelf(NamedTuple):
    """Where rounded weights are kept, and who is told of a damaged file."""

    folder: Path
    logger: Logger
    is_optional: bool = False  # if it cannot keep them, the weights may go in memory


def width_for(projections: Projections, name: str, part: TensorSlice) -> Width | None:
    """Returns the width that a tensor is rounded to, or None if it stays as stored."""
    if projections == "exact" or part.format or len(part.shape) != 2 or _STAYS_EXACT.search(name):
        return None
    if name == "lm_head.weight":
        return "int8" if projections == "int4" else None
    return "int8" if _SENSITIVE.search(name) else projections


def rounded_bytes(projections: Projections, name: str, part: TensorSlice) -> int:
    """Counts the bytes of a slice once it is rounded: none, if it stays as stored."""
    if not (width := width_for(projections, name, part)):
        return 0
    return sum(array.nbytes for array in ROUNDINGS[width].arrays(*map(len, part.extent)).values())


@dataclass(frozen=True)
class Rounder:
    """Rounds one rank's slice of a weight into private memory, when called with its name."""

    projections: Projections
    kernels: KernelSet
    read: Callable[[str, TensorSlice], Tensor | Matrix]
    slices: Mapping[str, TensorSlice]

    def __call__(self, name: str) -> Rounded | None:
        if not (width := self.width(name)):
            return None
        weight = self._floats(name, self.slices[name])
        rounded = quantize(self.kernels, weight, width)
        release(weight)
        return rounded

    def width(self, name: str) -> Width | None:
        return width_for(self.projections, name, self.slices[name])

    def whole(self, name: str) -> Tensor:
        """Returns the stored weight with every rank's slice."""
        part = self.slices[name]
        return self._floats(name, part._replace(span=range(part.shape[part.dim])))

    def _floats(self, name: str, part: TensorSlice) -> Tensor:
        weight = self.read(name, part)
        assert isinstance(weight, Tensor), "a packed weight has no width"
        return weight
