"""Shares a CPU machine's memory among the weights, the caches and a prefill's activations.

The system reports the memory under mapped weights as available, so a host that went by that figure
alone would push the weights out to disk. The dense weights come first, as every token reads them.
"""

import math
from typing import NamedTuple

import torch

from k3_plugin.checkpoint.layout import TensorSlice, tensor_slices
from k3_plugin.errors import K3Error
from k3_plugin.model.config import K3Config
from k3_plugin.model.parallel import GroupRank, Placement
from k3_plugin.model.step import kda_slot_shapes
from k3_plugin.serving.numerics import Numerics

# Even the smallest cache that we choose has room for a request this long.
LEAST_CONTEXT = 32768
# By now a chunk's arithmetic outlasts its reads by far, and other requests wait for all of it.
_LARGEST_CHUNK = 32768
_CHUNK_MULTIPLE = 1024


class Weights(NamedTuple):
    """Bytes of weights, as they lie in memory."""

    dense: int  # every token reads all of these
    experts: int = 0
    embedding: int = 0  # of which a token reads one row

    @property
    def total(self) -> int:
        return sum(self)


class _FirstExpertOnly(Placement):
    experts = GroupRank(0, 2**31)


def counted_slices(
    config: K3Config, placement: Placement | None = None
) -> list[tuple[str, TensorSlice, int]]:
    """Lists a rank's slices, with one expert a layer and the number that it stands for.

    K3 has half a million tensors, but a layer's experts are all alike.
    """
    placement = placement or Placement(range(config.num_layers))

    def count(name: str) -> int:
        moe = config.moe_of(name)
        return len(placement.experts.share_of(moe.experts)) if moe else 1

    slices = tensor_slices(config, _FirstExpertOnly(**vars(placement)))
    return [(name, part, count(name)) for name, part in slices.items()]


def count_weights(config: K3Config, placement: Placement, numerics: Numerics) -> Weights:
    dense = experts = embedding = 0
    for name, part, count in counted_slices(config, placement):
        size = numerics.rounded_bytes(name, part) or part.stored_bytes
        if ".experts." in name:
            experts += count * size
        elif name == "embed_tokens.weight" and not config.tied_head:
            embedding += size
        else:
            dense += size
    return Weights(dense, experts, embedding)


def sequence_bytes(
    config: K3Config, placement: Placement, numerics: Numerics, dtype: torch.dtype
) -> tuple[int, int]:
    """Counts what a rank caches for one KDA state, and for one token."""
    history, state = map(math.prod, kda_slot_shapes(config, placement.tensor.ranks))
    kda = len(config.kda_layers.intersection(placement.layers))
    rows = (len(placement.layers) - kda) * config.mla.cache_width
    state_bytes = history * dtype.itemsize + state * numerics.state_dtype.itemsize
    return kda * state_bytes, rows * numerics.page_dtype(dtype).itemsize


def cache_budget(
    available: int, weights: Weights, fraction: float | None = None, least: int = 0
) -> int:
    """Gives the cache half of what the weights leave free.

    If that is less than an eighth of `available`, experts give way to make up the eighth, but the
    cache takes at most half of what the dense weights leave. Those give way only for `least`.
    `fraction` is the share of available memory that the user gives to weights and cache together.
    """
    if fraction is None:
        beside_dense = min(available // 8, (available - weights.dense) // 2)
        return max((available - weights.total) // 2, beside_dense, min(least, available // 2))
    if (budget := int(available * fraction) - weights.total) <= 0:
        raise K3Error(
            f"{fraction:.0%} of the {available / 2**30:.1f} GiB available leaves no cache beside "
            f"{weights.total / 2**30:.1f} GiB of weights. Raise the memory fraction, or leave it "
            "unset."
        )
    return budget


def prefill_chunk(
    config: K3Config, numerics: Numerics, dtype: torch.dtype, available: int, ranks: int = 1
) -> int:
    """Returns the tokens of the largest prefill chunk for a machine, or 0 if the experts fit.

    A chunk reads nearly every expert once, so where they come from disk, it gets a quarter of the
    memory. That is free again after the prefill, and what it evicted is little to read back.
    """
    weights = count_weights(config, Placement(range(config.num_layers)), numerics)
    if weights.total + cache_budget(available, weights) <= available:
        return 0
    tokens = available // 4 // activation_bytes(config, dtype, ranks)
    return min(tokens // _CHUNK_MULTIPLE * _CHUNK_MULTIPLE, _LARGEST_CHUNK)


def activation_bytes(config: K3Config, dtype: torch.dtype, ranks: int = 1) -> int:
    """Bounds the memory that one token of a prefill takes on all `ranks` together."""
    hidden, kda, mla = config.hidden_size, config.kda, config.mla
    # The bank, the running sum, a layer's input and output, and the host's copies of them.
    residual = (config.banked_before(config.num_layers) + 8) * hidden
    widest_layer = max(
        7 * kda.heads * kda.head_size,
        mla.heads * (mla.nope_size + mla.rope_size + 2 * mla.value_size) + 4 * mla.cache_width,
        3 * config.dense_size,
        *(
            6 * hidden + 3 * moe.shared_experts * moe.inner_size + 2 * moe.experts
            for moe in filter(None, map(config.moe_at, range(config.num_layers)))
        ),
    )
    # Tensor ranks split a layer, but pipeline stages each run a whole one.
    return ranks * (residual + widest_layer) * dtype.itemsize
