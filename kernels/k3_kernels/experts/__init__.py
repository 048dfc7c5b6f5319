"""Runs each token through its routed experts, and sums their weighted outputs in fp32.

    return Σ_j weights[t, j] · down_e(activate(gate_e(x_t), up_e(x_t)))        where e = ids[t, j]

`pack_experts` runs once, on tensors mapped from the checkpoint, and returns whatever the same
set's `run_experts` wants. Packed experts stay packed. An id outside the packed experts is skipped:
under expert parallelism another rank holds it, and `total` counts the experts of all ranks.
"""

from typing import NamedTuple, Protocol, runtime_checkable

from torch import Tensor

from k3_kernels.formats import Matrix
from k3_kernels.routing import Routing


class Expert(NamedTuple):
    """One expert's three matrices. In a layer, all gates and ups have one format, and all downs."""

    gate: Matrix
    up: Matrix
    down: Matrix


class EarlyRouter(NamedTuple):
    """A layer's router, to be run on the input of the layer before it."""

    rescale: Tensor  # fp32 [K]: turns that layer's norm weights into this one's
    weight: Tensor
    bias: Tensor
    routing: Routing
    first: int  # the id of the first packed expert


@runtime_checkable
class Paged(Protocol):
    """Packed experts that may have to come from disk."""

    def read_ahead(self, ids: Tensor) -> None:
        """Starts reading the chosen experts from disk. Pass `run_experts` the same ids next."""

    def guess(self, x: Tensor, router: EarlyRouter) -> None:
        """May read the experts that `router` picks for `x`, while their drive is idle."""
