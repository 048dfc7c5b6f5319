"""Runs each token through its routed experts, and sums their weighted outputs in fp32.

    return Σ_j weights[t, j] · down_e(activate(gate_e(x_t), up_e(x_t)))        where e = ids[t, j]

`pack_experts` runs once, on tensors mapped from the checkpoint, and returns whatever the same
set's `run_experts` wants. MXFP4 experts stay packed. An id outside the packed experts is skipped:
under expert parallelism another rank holds it, and `total` counts the experts of all ranks.
"""

from typing import NamedTuple, Protocol, runtime_checkable

from torch import Tensor

from k3_kernels.routing import Routing


class Matrix(NamedTuple):
    """A weight [N, K], whose rows may have any stride.

    With no scales, `values` is bf16 or fp32 [N, K]. In MXFP4, `values` is uint8 [N, K / 2] and
    `scales` is uint8 [N, K / 32].
    """

    values: Tensor
    scales: Tensor | None = None


class Expert(NamedTuple):
    """One expert's three matrices. All matrices of a layer's experts have the same format."""

    gate: Matrix
    up: Matrix
    down: Matrix


@runtime_checkable
class Paged(Protocol):
    """Packed experts that may have to come from disk."""

    def read_ahead(self, ids: Tensor) -> None:
        """Starts reading the chosen experts from disk. Pass `run_experts` the same ids next."""

    def guess(self, x: Tensor, router: Tensor, bias: Tensor, routing: Routing, first: int) -> None:
        """May start reading the experts that `router` would pick for `x`, while a drive is idle.

        `x` stands in for the router's next input. The first of these experts has the id `first`.
        """
