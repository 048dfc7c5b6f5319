"""Σ_j weights[t, j] · down_e(activate(gate_e(x_t), up_e(x_t))) with e = ids[t, j], summed in fp32.

`pack_experts` runs once, on tensors mapped from the checkpoint, and returns whatever the same
set's `run_experts` wants. MXFP4 experts stay packed. An id outside the packed experts is skipped:
under expert parallelism another rank holds it.
"""

from typing import NamedTuple, Protocol, runtime_checkable

from torch import Tensor


class Matrix(NamedTuple):
    """A weight [N, K], whose rows may have any stride.

    With no scales, `values` is bf16 or fp32 [N, K]. In MXFP4, `values` is uint8 [N, K / 2] and
    `scales` is uint8 [N, K / 32].
    """

    values: Tensor
    scales: Tensor | None = None


class Expert(NamedTuple):
    """All matrices of all of a layer's experts have one format."""

    gate: Matrix
    up: Matrix
    down: Matrix


@runtime_checkable
class Paged(Protocol):
    """Packed experts that may have to come from disk."""

    def read_ahead(self, ids: Tensor) -> None:
        """Start on the experts that the next `run_experts`, given this same tensor, will need."""
