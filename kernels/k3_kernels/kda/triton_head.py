"""The parts of KDA that decode and prefill share, for one head of one sequence."""

from typing import NamedTuple

import triton
import triton.language as tl

from k3_kernels import kda
from k3_kernels.triton_layout import Rows
from k3_kernels.triton_numerics import LOG2_E, sigmoid

_QK_NORM_EPS = tl.constexpr(kda.QK_NORM_EPS)


class History(NamedTuple):
    base: tl.tensor
    slot_stride: int
    tap_stride: int
    channel_stride: int


@triton.jit
def load_sequence(
    query_start: tl.tensor, lengths: tl.tensor, slots: tl.tensor, row: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Its first token, count of new tokens (0 for padding), slot, and whether it has a past."""
    start, length, slot = tl.load(query_start + row), tl.load(lengths + row), tl.load(slots + row)
    count = tl.load(query_start + row + 1) - start
    real = (length > 0) & (slot >= 0)
    return start.to(tl.int64), tl.where(real, count, 0), slot.to(tl.int64), length > count


@triton.jit
def load_snapshot(
    snapshot_after: tl.tensor, snapshot_slots: tl.tensor, row: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """After how many new tokens a snapshot is due (0 for none), and its slot."""
    if snapshot_after is None:
        after, slot = row * 0, row * 0
    else:
        after, slot = tl.load(snapshot_after + row), tl.load(snapshot_slots + row)
    return tl.where(slot < 0, 0, tl.maximum(after, 0)), slot.to(tl.int64)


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
    BLOCK_TAPS: tl.constexpr,
) -> tl.tensor:
    """The `TAPS` raw inputs that end with the `count`-th new token, oldest first."""
    taps = tl.arange(0, BLOCK_TAPS)[:, None]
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
    """Keep all but the oldest of a window. Threads read each other's rows, so barrier first."""
    taps = tl.arange(0, window.shape[0])[:, None]
    kept = (taps > 0) & (taps < TAPS) & inside
    tl.store(history_at(history, slot, taps - 1, channels), window, kept)


@triton.jit
def unit(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) + _QK_NORM_EPS)


@triton.jit
def log2_decay(z: tl.tensor, a_log: tl.tensor, LOWER_BOUND: tl.constexpr) -> tl.tensor:
    """g in base 2, which is the base that the hardware raises."""
    if LOWER_BOUND is None:
        softplus = tl.maximum(z * LOG2_E, 0.0) + tl.log2(1 + tl.exp2(tl.abs(z) * -LOG2_E))
        g = -tl.exp(a_log) * softplus
    else:
        g = (LOWER_BOUND * LOG2_E) * sigmoid(tl.exp(a_log) * z)
    return g
