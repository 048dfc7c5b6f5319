"""Runs one new token of each sequence through KDA, in one launch.

A program owns one head of one slot: its state and its channels of the history. It reads and
writes each once, and no other program touches them.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton import next_power_of_2

from k3_kernels.kda.triton_head import (
    PER_STEP,
    Batch,
    History,
    Inputs,
    Weights,
    load_sequence,
    load_snapshot,
    load_window,
    log2_decay,
    store_history,
    unit,
    writes_slot,
)
from k3_kernels.triton_layout import Rows, rows
from k3_kernels.triton_numerics import sigmoid, store
from k3_kernels.triton_runtime import current_gpu


def decode(out: Tensor, batch: Batch) -> None:
    _, heads, value_size, key_size = batch.cache.state.shape
    cells = next_power_of_2(key_size) * next_power_of_2(value_size)
    gpu = current_gpu()
    _decode[(len(batch.lengths), heads)](
        **batch.arguments(),
        out=out,
        tentative=batch.cache.tentative,
        states=rows(batch.cache.state),
        eps=batch.weights.eps,
        LOWER_BOUND=batch.weights.lower_bound,
        num_warps=gpu.warps(cells, gpu.tiles("kda_decode", out.dtype)["per_thread"]),
    )


@triton.jit(do_not_specialize=[*PER_STEP, "tentative"])
def _decode(
    out: tl.tensor,
    inputs: Inputs,
    weights: Weights,
    history: History,
    states: Rows,
    query_start: tl.tensor,
    lengths: tl.tensor,
    slots: tl.tensor,
    snapshot_after: tl.tensor,
    snapshot_slots: tl.tensor,
    tentative: tl.tensor,
    eps: tl.float32,
    LOWER_BOUND: tl.constexpr,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    TAPS: tl.constexpr,
) -> None:
    row, head = tl.program_id(0), tl.program_id(1)
    token, count, slot, has_past = load_sequence(query_start, lengths, slots, row)
    if count <= 0:
        return
    after, snapshot = load_snapshot(snapshot_after, snapshot_slots, row)

    BLOCK_K: tl.constexpr = next_power_of_2(K)
    BLOCK_V: tl.constexpr = next_power_of_2(V)
    keys, values = tl.arange(0, BLOCK_K)[None, :], tl.arange(0, BLOCK_V)[None, :]
    is_key, is_value = keys < K, values < V
    keys, values = head * K + keys, head * V + values
    cells = head * V * K + tl.arange(0, BLOCK_V)[:, None] * K + tl.arange(0, BLOCK_K)[None, :]
    is_cell = (tl.arange(0, BLOCK_V)[:, None] < V) & is_key

    q, k, v, decay, beta, gate = inputs
    conv, a_log, dt_bias, norm_weight = weights
    k_channels, v_channels = H * K + keys, 2 * H * K + values
    q_window = load_window(q, history, token, slot, has_past, 1, keys, keys, is_key, TAPS)
    k_window = load_window(k, history, token, slot, has_past, 1, keys, k_channels, is_key, TAPS)
    v_window = load_window(v, history, token, slot, has_past, 1, values, v_channels, is_value, TAPS)
    z = tl.load(decay.base + token * decay.stride + keys, is_key, 0.0).to(tl.float32)
    z += tl.load(dt_bias + keys, is_key, 0.0)
    strength = sigmoid(tl.load(beta.base + token * beta.stride + head).to(tl.float32))
    opening = tl.load(gate.base + token * gate.stride + values, is_value, 0.0).to(tl.float32)
    scale = tl.load(norm_weight + values - head * V, is_value, 0.0) * sigmoid(opening)

    CHANNELS: tl.constexpr = H * (2 * K + V)
    taps = tl.arange(0, next_power_of_2(TAPS))[:, None]
    q_weights = tl.load(conv + taps * CHANNELS + keys, (taps < TAPS) & is_key, 0.0)
    k_weights = tl.load(conv + taps * CHANNELS + k_channels, (taps < TAPS) & is_key, 0.0)
    v_weights = tl.load(conv + taps * CHANNELS + v_channels, (taps < TAPS) & is_value, 0.0)
    # The compiler keeps the layout of the last load, and the state is the one not to rearrange.
    state = tl.load(states.base + slot * states.stride + cells, is_cell & has_past, 0.0)
    state = state.to(tl.float32)

    query = unit(_convolve(q_window, q_weights)[None, :]) * K**-0.5
    key = unit(_convolve(k_window, k_weights)[None, :])
    value = _convolve(v_window, v_weights)[:, None]
    state *= tl.exp2(log2_decay(z, tl.load(a_log + head), LOWER_BOUND))
    state += strength * (value - tl.sum(state * key, 1, keep_dims=True)) * key
    read = tl.sum(state * query, 1)[None, :]

    # Every thread has read the slot before any overwrites it.
    tl.debug_barrier()
    for copy in range(tl.where(writes_slot(tentative, row), 0, 1), 1 + (after > 0).to(tl.int32)):
        target = slot if copy == 0 else snapshot
        store(states.base + target * states.stride + cells, state, is_cell)
        store_history(history, target, q_window, keys, is_key, TAPS)
        store_history(history, target, k_window, k_channels, is_key, TAPS)
        store_history(history, target, v_window, v_channels, is_value, TAPS)

    read *= tl.rsqrt(tl.sum(read * read, 1, keep_dims=True) / V + eps)
    store(out + token * (H * V) + values, read * scale, is_value)


@triton.jit
def _convolve(window: tl.tensor, weights: tl.tensor) -> tl.tensor:
    mixed = tl.sum(weights * window.to(tl.float32), 0)
    return mixed * sigmoid(mixed)
