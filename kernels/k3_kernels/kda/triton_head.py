"""The parts of KDA that decode and prefill share, for one head of one sequence."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton import next_power_of_2

from k3_kernels.kda import QK_NORM_EPS, KdaCache, KdaInputs, KdaWeights
from k3_kernels.triton_layout import Rows, rows
from k3_kernels.triton_numerics import LOG2_E, sigmoid

_QK_NORM_EPS = tl.constexpr(QK_NORM_EPS)
# Kernel parameters whose alignment changes from step to step, and must not cause a recompile.
PER_STEP = ["query_start", "lengths", "slots", "snapshot_after", "snapshot_slots"]


class Inputs(NamedTuple):
    q: Rows
    k: Rows
    v: Rows
    decay: Rows
    beta: Rows
    gate: Rows


class History(NamedTuple):
    base: tl.tensor
    slot_stride: int
    tap_stride: int
    channel_stride: int


class Weights(NamedTuple):
    conv: tl.tensor
    a_log: tl.tensor
    dt_bias: tl.tensor
    norm: tl.tensor


class Batch(NamedTuple):
    """Some consecutive sequences of a step, with the layer's inputs, weights and cache."""

    inputs: KdaInputs
    weights: KdaWeights
    cache: KdaCache
    query_start: Tensor
    lengths: Tensor

    def arguments(self) -> dict[str, Any]:
        """Returns the arguments that every KDA kernel takes."""
        inputs, weights, cache, query_start, lengths = self
        _, heads, value_size, key_size = cache.state.shape
        return {
            "inputs": Inputs._make(map(rows, inputs)),
            "weights": Weights(weights.conv, weights.a_log, weights.dt_bias, weights.norm_weight),
            "history": History(cache.history, *cache.history.stride()),
            "query_start": query_start,
            "lengths": lengths,
            "slots": cache.slots,
            "snapshot_after": cache.snapshot_after,
            "snapshot_slots": cache.snapshot_slots,
            "H": heads,
            "K": key_size,
            "V": value_size,
            "TAPS": len(weights.conv),
        }


@triton.jit
def load_sequence(
    query_start: tl.tensor, lengths: tl.tensor, slots: tl.tensor, row: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Returns the first token, the count of new ones (0 if padding), the slot and `has_past`."""
    start, length, slot = tl.load(query_start + row), tl.load(lengths + row), tl.load(slots + row)
    count = tl.load(query_start + row + 1) - start
    real = (length > 0) & (slot >= 0)
    return start.to(tl.int64), tl.where(real, count, 0), slot.to(tl.int64), length > count


@triton.jit
def load_snapshot(
    snapshot_after: tl.tensor, snapshot_slots: tl.tensor, row: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Returns after how many new tokens a snapshot is due (0 for none), and its slot."""
    if snapshot_after is None:
        after, slot = row * 0, row * 0
    else:
        after, slot = tl.load(snapshot_after + row), tl.load(snapshot_slots + row)
    return tl.where(slot < 0, 0, tl.maximum(after, 0)), slot.to(tl.int64)


@triton.jit
def writes_slot(tentative: tl.tensor, row: tl.tensor) -> tl.tensor:
    return True if tentative is None else tl.load(tentative + row) == 0


@triton.jit
def history_at(
    history: History, slot: tl.tensor, taps: tl.tensor, channels: tl.tensor
) -> tl.tensor:
    offsets = (
        taps.to(tl.int64) * history.tap_stride + channels.to(tl.int64) * history.channel_stride
    )
    return history.base + slot * history.slot_stride + offsets


@triton.jit
def load_window(
    x: Rows,
    history: History,
    start: tl.tensor,
    slot: tl.tensor,
    has_past: tl.tensor,
    count: tl.tensor,
    columns: tl.tensor,
    channels: tl.tensor,
    inside: tl.tensor,
    TAPS: tl.constexpr,
) -> tl.tensor:
    """Returns the `TAPS` raw inputs that end with the `count`-th new token, oldest first."""
    taps = tl.arange(0, next_power_of_2(TAPS))[:, None]
    positions = count - TAPS + taps
    wanted = (taps < TAPS) & inside
    new = tl.load(x.base + (start + positions) * x.stride + columns, wanted & (positions >= 0), 0.0)
    remembered = history_at(history, slot, positions + (TAPS - 1), channels)
    old = tl.load(remembered, wanted & (positions < 0) & has_past, 0.0)
    return tl.where(positions < 0, old, new)


@triton.jit
def store_history(
    history: History,
    slot: tl.tensor,
    window: tl.tensor,
    channels: tl.tensor,
    inside: tl.tensor,
    TAPS: tl.constexpr,
) -> None:
    """Stores all but a window's oldest row. Put a barrier first: threads read others' rows."""
    taps = tl.arange(0, window.shape[0])[:, None]
    kept = (taps > 0) & (taps < TAPS) & inside
    tl.store(history_at(history, slot, taps - 1, channels), window, kept)


@triton.jit
def unit(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) + _QK_NORM_EPS)


@triton.jit
def log2_decay(z: tl.tensor, a_log: tl.tensor, LOWER_BOUND: tl.constexpr) -> tl.tensor:
    """Returns g, the log of the decay, in base 2, since the hardware computes `exp2`."""
    if LOWER_BOUND is None:
        softplus = tl.maximum(z * LOG2_E, 0.0) + tl.log2(1 + tl.exp2(tl.abs(z) * -LOG2_E))
        g = -tl.exp(a_log) * softplus
    else:
        g = (LOWER_BOUND * LOG2_E) * sigmoid(tl.exp(a_log) * z)
    return g
