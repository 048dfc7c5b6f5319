"""Defines what a host tells the model about one forward pass."""

from typing import NamedTuple, Protocol

from torch import Tensor

from k3_kernels.kda import KdaCache
from k3_kernels.kda.replay import Replay
from k3_kernels.mla import MlaCache
from k3_kernels.sequences import Sequences
from k3_plugin.model.config import K3Config


class Step(Protocol):
    """Gives the batch's sequences, and each layer's cache.

    A layer asks for its cache just before using it, so the host may still be loading later ones.
    """

    @property
    def sequences(self) -> Sequences: ...

    def kda_cache(self, layer: int) -> KdaCache: ...

    def mla_cache(self, layer: int) -> MlaCache: ...

    def replay(self, layer: int) -> Replay | None:
        """Returns what keeps a KDA layer's inputs, if the step has drafts."""


class Residual(NamedTuple):
    """What one pipeline stage passes to the next."""

    running_sum: Tensor  # [T, D]
    bank: Tensor  # [T, entries so far, D]


def kda_slot_shapes(
    config: K3Config, ranks: int = 1
) -> tuple[tuple[int, int], tuple[int, int, int]]:
    """Returns the shapes of a sequence's convolution history and state, in one layer of a rank."""
    heads, size = config.kda.heads // ranks, config.kda.head_size
    return (config.kda.conv_taps - 1, 3 * heads * size), (heads, size, size)
