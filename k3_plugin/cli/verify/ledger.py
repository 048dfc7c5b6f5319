"""Records how far each op is from its reference, and the first that is too far."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

# The relative error allowed in any row. A bf16 result has been rounded by 2**-9 a few times.
BOUNDS = {torch.float32: 5e-5, torch.bfloat16: 2e-2}


@dataclass(frozen=True)
class Disagreement:
    layer: int | None  # None is after the last layer
    op: str
    detail: str

    def __str__(self) -> str:
        place = "after the last layer" if self.layer is None else f"layer {self.layer}"
        return f"{place}, op {self.op}: {self.detail}"


@dataclass
class Ledger:
    """Collects comparisons. The caller keeps `layer` and `dtype` set to what is running."""

    layer: int | None = 0
    dtype: torch.dtype = torch.float32
    first: Disagreement | None = None
    worst: dict[str, dict[str, float]] = field(default_factory=dict)  # by op, then dtype

    def compare(
        self, op: str, what: str, actual: Tensor, expected: Tensor, bound: float | None = None
    ) -> None:
        dtype, bound = str(self.dtype).removeprefix("torch."), bound or BOUNDS[self.dtype]
        if actual.shape != expected.shape:
            self.fail(op, f"{what} has shape {list(actual.shape)}, not {list(expected.shape)}")
        elif not expected.isfinite().all():
            self.fail(op, f"{what} is not finite in the reference either, so suspect the weights")
        elif not math.isfinite(error := float(row_errors(actual, expected).max())):
            self.fail(op, f"{what} is not finite in {dtype}")
        else:
            worst = self.worst.setdefault(op, {})
            worst[dtype] = max(worst.get(dtype, 0.0), error)
            if error > bound:
                self.fail(op, f"{what} is off by {error:.2g} in {dtype}, and {bound:g} is allowed")

    def fail(self, op: str, detail: str) -> None:
        self.first = self.first or Disagreement(self.layer, op, detail)


def row_errors(actual: Tensor, expected: Tensor) -> Tensor:
    """Returns each row's error relative to its norm, or to the mean norm if that is larger."""
    actual, expected = actual.flatten(1).double(), expected.flatten(1).double()
    sizes = expected.norm(dim=1)
    return (actual - expected).norm(dim=1) / sizes.clamp(min=max(float(sizes.mean()), 1e-30))
