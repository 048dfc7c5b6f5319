"""Muon for the hidden matrices, which finds look-up far sooner than Adam, and Adam for the rest."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

MATRIX_RATE, MATRIX_DECAY, MOMENTUM = 0.012, 0.02, 0.9
ADAM_RATE, ADAM_BETAS = 0.008, (0.9, 0.99)
# The tower sees only a picture or two a step.
VISION_SLOWDOWN = 0.3


class Optimizer:
    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self.weights = {name: weight for name, weight in weights.items() if weight.requires_grad}
        self._by_shape: dict[torch.Size, list[str]] = defaultdict(list)
        self.moments = {f"mean.{name}": torch.zeros_like(w) for name, w in self.weights.items()}
        for name, weight in self.weights.items():
            if name.startswith("layers.") and weight.dim() == 2 and min(weight.shape) >= 16:
                self._by_shape[weight.shape].append(name)
            else:
                self.moments[f"square.{name}"] = torch.zeros_like(weight)

    @torch.no_grad()
    def step(self, number: int, pace: float) -> None:
        """Uses up the gradients. Steps count from 1, and `pace` scales every rate."""
        torch.nn.utils.clip_grad_norm_(self.weights.values(), 1.0)
        for names in self._by_shape.values():
            updates = _orthogonalised(torch.stack([self._look_ahead(name) for name in names]))
            rate = pace * MATRIX_RATE
            scale = max(1, updates.shape[1] / updates.shape[2]) ** 0.5
            for name, update in zip(names, updates, strict=True):
                self.weights[name].mul_(1 - rate * MATRIX_DECAY).sub_(update, alpha=rate * scale)
        for name, weight in self.weights.items():
            if f"square.{name}" in self.moments and weight.grad is not None:
                slowdown = VISION_SLOWDOWN if name.startswith(("vision_", "mm_")) else 1
                weight.sub_(
                    self._adam(name, weight.grad, number), alpha=pace * ADAM_RATE * slowdown
                )
            weight.grad = None

    def _look_ahead(self, name: str) -> Tensor:
        grad = self.weights[name].grad
        assert grad is not None
        return grad.lerp(self.moments[f"mean.{name}"].lerp_(grad, 1 - MOMENTUM), MOMENTUM)

    def _adam(self, name: str, grad: Tensor, number: int) -> Tensor:
        first, second = ADAM_BETAS
        mean = self.moments[f"mean.{name}"].lerp_(grad, 1 - first)
        square = self.moments[f"square.{name}"].lerp_(grad * grad, 1 - second)
        spread = (square / (1 - second**number)).sqrt_().add_(1e-8)
        return mean / spread.mul_(1 - first**number)


def _orthogonalised(matrices: Tensor) -> Tensor:
    """Pushes every singular value towards 1, by Newton-Schulz steps with Muon's coefficients."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalised(matrices.mT).mT
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(
            x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445
        )
    return x
