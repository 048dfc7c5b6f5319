"""Describes which part of the model a rank holds, and how it exchanges data with the others."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from k3_kernels.collectives.cpu import SharedGroup
from k3_kernels.formats import Format
from k3_plugin.errors import K3Error
from k3_plugin.model.config import K3Config, MoeConfig


@dataclass(frozen=True)
class GroupRank:
    """One rank's position in a group of `ranks` that split something evenly among them."""

    rank: int = 0
    ranks: int = 1

    def of(self, size: int) -> range:
        """Returns this rank's indices out of `size`. If it is uneven, the last ranks get fewer."""
        part = -(-size // self.ranks)
        return range(size)[self.rank * part : (self.rank + 1) * part]

    def share_of(self, count: int) -> range:
        """Like `of`, but no two ranks differ by more than one. The first has the most."""
        return range(-(-count * self.rank // self.ranks), -(-count * (self.rank + 1) // self.ranks))


@dataclass(frozen=True)
class Placement:
    """Says what one rank holds: a pipeline stage's layers, split over the ranks of `tensor`.

    Those same ranks form `expert_groups` groups. With 4 ranks in 2 groups, ranks 0 and 1 each hold
    half of every expert in the first half, and ranks 2 and 3 share the other experts likewise.
    """

    layers: range
    tensor: GroupRank = GroupRank()
    expert_groups: int = 1
    splits_common: bool = False  # pays only where ranks exchange tensors cheaply

    def common(self, rows: int) -> GroupRank:
        """Says how to split a projection whose whole output every rank needs, if at all."""
        last = GroupRank(self.tensor.ranks - 1, self.tensor.ranks)
        return self.tensor if self.splits_common and last.of(rows) else GroupRank()

    @property
    def experts(self) -> GroupRank:
        return GroupRank(self.tensor.rank // self.inside_expert.ranks, self.expert_groups)

    @property
    def inside_expert(self) -> GroupRank:
        members = self.tensor.ranks // self.expert_groups
        return GroupRank(self.tensor.rank % members, members)


@dataclass(frozen=True)
class Collectives:
    """Holds the all-reduce and the all-gather for one stage. The defaults suit a single rank."""

    all_reduce: Callable[[Tensor], Tensor] = lambda x: x
    gather_columns: Callable[[Tensor], Tensor] = lambda x: x
    shared: SharedGroup | None = None  # set if those two are its methods, and not the host's


def check_degrees(config: K3Config, tensor: int, expert_groups: int = 1, stages: int = 1) -> None:
    """Refuses parallel sizes that the model cannot be split into, and names those that work."""
    heads = sorted({config.kda.heads, config.mla.heads})
    by_heads = [n for n in range(1, heads[0] + 1) if all(count % n == 0 for count in heads)]
    if tensor not in by_heads:
        raise K3Error(
            f"Tensor-parallel size {tensor} does not divide the model's "
            f"{' and '.join(map(str, heads))} heads. Use one of {by_heads}."
        )
    if stages > config.num_layers:
        raise K3Error(
            f"Pipeline-parallel size {stages} is more than the model's {config.num_layers} layers. "
            f"Use 1 to {config.num_layers}."
        )
    if config.moe:
        _check_experts(config, config.moe, tensor, expert_groups, by_heads)


def _check_experts(
    config: K3Config, moe: MoeConfig, tensor: int, expert_groups: int, by_heads: list[int]
) -> None:
    if moe.experts_by_layer:  # no size would divide them all, so ranks may differ by one
        fewest = min((moe.experts_by_layer[layer] for layer in moe.layers), default=tensor)
        if expert_groups > fewest or tensor % expert_groups:
            raise K3Error(
                f"Expert-parallel size {expert_groups} must divide the tensor-parallel size, and "
                f"be at most the {fewest} experts of the most pruned layer."
            )
    elif moe.experts % expert_groups or tensor % expert_groups:
        usable = [n for n in by_heads if moe.experts % n == 0]
        raise K3Error(
            f"Expert-parallel size {expert_groups} must divide the model's {moe.experts} experts "
            f"and the tensor-parallel size. Use one of {usable}."
        )
    for format in {config.expert_formats(layer)[-1] for layer in moe.layers}:
        if not _splits(moe.inner_size, tensor // expert_groups, format):
            usable = [n for n in by_heads if _splits(moe.inner_size, n, format)]
            raise K3Error(
                f"An expert's width of {moe.inner_size} cannot be split over "
                f"{tensor // expert_groups} ranks in multiples of "
                f"{format.column_unit if format else 1}. Use a tensor-parallel size in {usable}, "
                "or expert parallelism."
            )


def _splits(width: int, ranks: int, format: Format | None) -> bool:
    return ranks == 1 or width % (ranks * (format.column_unit if format else 1)) == 0
