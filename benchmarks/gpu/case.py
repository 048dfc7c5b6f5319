"""Describes one comparison between our kernel and its peers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class Trial:
    """A call to time. `finish` then does what a peer leaves out, so that the results compare."""

    run: Callable[[], Any]
    finish: Callable[[Any], Tensor] = lambda result: result

    def result(self) -> Tensor:
        return self.finish(self.run())


@dataclass(frozen=True)
class Case:
    """Our trial and the peers'. Each is built on its own copy of whatever it changes."""

    name: str
    ours: Callable[[], Trial]
    peers: dict[str, Callable[[], Trial]] = field(default_factory=dict)
    reference: Callable[[], Tensor] | None = None  # the right result, for an op with no peer
    bytes_moved: int = 0  # the same count for every contender
    flops: int = 0
    in_graph: bool = False
    swept: tuple[str, ...] = ()  # the launches whose tiles are tuned on this case


def difference(result: Tensor, ours: Tensor) -> float:
    ours = ours.flatten().float()
    return float((result.flatten().float() - ours).norm() / ours.norm())


def worst_row_difference(result: Tensor, ours: Tensor) -> float:
    """A race spoils few tokens, which `difference` would lose among thousands."""
    ours = ours.float().reshape(-1, ours.shape[-1])
    errors, sizes = (result.float().reshape(ours.shape) - ours).norm(dim=1), ours.norm(dim=1)
    return float((errors / sizes.maximum(sizes.mean())).max())
