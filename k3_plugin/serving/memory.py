"""How much of a CPU machine's memory the cache takes."""

from k3_plugin.checkpoint.layout import tensor_slices
from k3_plugin.errors import K3Error
from k3_plugin.model.config import K3Config
from k3_plugin.model.parallel import Placement


def weight_bytes(config: K3Config, placement: Placement) -> int:
    """Counts one rank's weights. Any that are not packed count as bf16."""
    return sum(part.stored_bytes for part in tensor_slices(config, placement).values())


def cache_budget(available: int, weights: int, fraction: float | None = None) -> int:
    """Gives the cache half of what the weights leave free, or an eighth of `available` if more.

    The system reports the memory under mapped weights as available, so a host that sized its
    cache from that figure alone would push the weights out to disk.
    `fraction` is the share of available memory that the user gives to weights and cache together.
    """
    if fraction is None:
        return max((available - weights) // 2, available // 8)
    if (budget := int(available * fraction) - weights) <= 0:
        raise K3Error(
            f"{fraction:.0%} of the {available / 2**30:.1f} GiB available leaves no cache beside "
            f"{weights / 2**30:.1f} GiB of weights. Raise the memory fraction, or leave it unset."
        )
    return budget
