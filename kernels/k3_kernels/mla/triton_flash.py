"""Attends one head of a tile of queries, causally, to one window of expanded context."""

import triton
import triton.language as tl

from k3_kernels.triton_layout import Rows, Stack, dot_size, find_tile
from k3_kernels.triton_numerics import dot, narrow, sigmoid, store


@triton.jit(do_not_specialize=["query_start", "sequences", "first_tile", "window"])
def attend_window(
    out: tl.tensor,
    carried: tl.tensor,
    carried_log_mass: tl.tensor,
    query: Stack,
    gate: Rows,
    expanded: tl.tensor,
    rope_keys: tl.tensor,
    query_start: tl.tensor,
    context_start: tl.tensor,
    sequences: tl.int32,
    first_tile: tl.int32,
    window: tl.int32,
    SCALE: tl.constexpr,
    H: tl.constexpr,
    N: tl.constexpr,
    R: tl.constexpr,
    V: tl.constexpr,
    CONTEXT_TILE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    # Late tiles see the most keys, so they start first.
    tile, head = tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(1).to(tl.int64)
    row, place = find_tile(query_start, sequences, tile, QUERIES, 1)
    first_token, end_token = tl.load(query_start + row), tl.load(query_start + row + 1)
    first_token += place * QUERIES
    context = tl.load(context_start + row)
    length = (tl.load(context_start + row + 1) - context).to(tl.int32)

    # From here on, positions count from the sequence's start.
    window_start = (first_tile - (context // CONTEXT_TILE + row)) * CONTEXT_TILE
    first_position = length - (end_token - first_token)
    seen = tl.minimum(first_position + QUERIES, length)
    begin, end = tl.maximum(window_start, 0), tl.minimum(window_start + window, seen)
    if (place < 0) | (first_token >= end_token) | (begin >= end):
        return
    begin, end, window_start = begin.to(tl.int32), end.to(tl.int32), window_start.to(tl.int32)

    steps = tl.arange(0, QUERIES)
    token = first_token.to(tl.int64) + steps
    real = token < end_token
    nopes, ropes = tl.arange(0, dot_size(N)), tl.arange(0, dot_size(R))
    values = tl.arange(0, dot_size(V))
    query_rows = query.base + token[:, None] * query.outer_stride + head * query.stride
    q_n = tl.load(query_rows + nopes[None, :], real[:, None] & (nopes[None, :] < N), 0.0)
    q_r = tl.load(query_rows + N + ropes[None, :], real[:, None] & (ropes[None, :] < R), 0.0)
    cells = (token[:, None] * H + head) * V + values[None, :]
    is_cell = real[:, None] & (values[None, :] < V)

    # What is carried is normalised, so it enters with mass 1 at its own log-mass. Position 0 is
    # visible to every query, so the peak is finite from the first tile of keys on.
    peak = tl.load(carried_log_mass + token * H + head, real & (begin > 0), -1e30)
    attended = tl.load(carried + cells, is_cell & (begin > 0), 0.0)
    mass = tl.full([QUERIES], 1.0, tl.float32)

    expanded += (head * window - window_start) * (N + V)
    rope_keys -= window_start.to(tl.int64) * R
    diagonal = tl.minimum(tl.maximum(first_position // KEYS * KEYS, begin), end)
    for masked in tl.static_range(2):
        for first in range(diagonal if masked else begin, end if masked else diagonal, KEYS):
            keys = tl.arange(0, KEYS)
            key_rows = expanded + tl.cast(first, tl.int64) * (N + V) + keys * (N + V)
            rope_rows = rope_keys + tl.cast(first, tl.int64) * R + keys * R
            k_n = tl.load(key_rows[None, :] + nopes[:, None], nopes[:, None] < N, 0.0)
            k_r = tl.load(rope_rows[None, :] + ropes[:, None], ropes[:, None] < R, 0.0)
            v = tl.load(key_rows[:, None] + N + values[None, :], values[None, :] < V, 0.0)
            scores = dot(q_n, k_n, dot(q_r, k_r))
            if masked:
                visible = first + keys[None, :] <= first_position + steps[:, None]
                scores = tl.where(visible, scores, -float("inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1) * SCALE)
            kept, weights = tl.exp2(peak - new_peak), tl.exp2(scores * SCALE - new_peak[:, None])
            attended = dot(narrow(weights, v.dtype), v, attended * kept[:, None])
            mass = mass * kept + tl.sum(weights, 1)
            peak = new_peak

    attended *= (1 / mass)[:, None]
    if end < seen:
        # Every thread has read the carried values before any overwrites them.
        tl.debug_barrier()
        tl.store(carried + cells, attended, is_cell)
        tl.store(carried_log_mass + token * H + head, peak + tl.log2(mass), real)
    else:
        if gate is not None:
            gates = gate.base + token[:, None] * gate.stride + head * V + values[None, :]
            attended *= sigmoid(tl.load(gates, is_cell, 0.0).to(tl.float32))
        store(out + cells, attended, is_cell)
