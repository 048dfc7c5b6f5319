"""Computes all of a chunk that does not depend on the state: a KDA prefill's first launch.

Write D(i, j) for the product of exp(g) over the chunk's tokens after j, up to and including i.
From the state S at the chunk's start, token i writes u_i k_iᵀ and reads o_i:

    u_i = β_i (v_i - S (k_i D(i, start)) - Σ_{j<i} (k_i · k_j D(i, j)) u_j)
    o_i = S (q_i D(i, start)) + Σ_{j≤i} (q_i · k_j D(i, j)) u_j

The first line is a triangular system. With its inverse and β in one matrix, `solver`, the chunk's
updates are u = solver v + erases Sᵀ.

Tensor cores need D(i, j) as a factor of i times a factor of j. The usual quotient of running
products overflows within 18 tokens at K3's bound, and sooner with none. Instead, blocks of 1, 2,
4, … tokens are merged in pairs. For j in the earlier block and i in the later, D splits at their
border into two factors of at most 1. Each is the exponential of a plain sum of g, so nothing
overflows or cancels, whatever the decay. The same merge extends the inverse by block substitution,
which stays accurate where nearly equal keys ruin a power series.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from k3_kernels.kda.triton_head import (
    PER_STEP,
    History,
    Inputs,
    Weights,
    history_at,
    load_sequence,
    load_snapshot,
    log2_decay,
    unit,
)
from k3_kernels.triton_layout import Rows, dot_size, find_tile
from k3_kernels.triton_numerics import dot, sigmoid

# A snapshot cuts a sequence into two segments, and each may end with a partial chunk.
SPARE_CHUNKS = tl.constexpr(2)
# 2 to this power is 0 in fp32, and a lower g might be infinite in fp16.
_NOTHING_RETAINED = tl.constexpr(-200.0)


class Chunks(NamedTuple):
    """The results that the scan reads. Rows are padded with zeros to the kernels' blocks."""

    q: tl.tensor  # [H, T, K]: q_i D(i, start), not yet divided by sqrt(K)
    k: tl.tensor  # [H, T, K]: k_j D(end, j)
    erases: tl.tensor  # [H, T, K]
    v: tl.tensor  # [H, T, V]
    solver: tl.tensor  # [H, T, chunk]
    attention: tl.tensor  # [H, T, chunk]: q_i · k_j D(i, j)
    retained: tl.tensor  # fp32 [chunks, H, K]: D(end, start)


@triton.jit(do_not_specialize=[*PER_STEP, "sequences", "tokens"])
def prepare_chunks(
    chunks: Chunks,
    inputs: Inputs,
    weights: Weights,
    history: History,
    query_start: tl.tensor,
    lengths: tl.tensor,
    slots: tl.tensor,
    snapshot_after: tl.tensor,
    snapshot_slots: tl.tensor,
    sequences: tl.int32,
    tokens: tl.int32,
    LOWER_BOUND: tl.constexpr,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    TAPS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    chunk, head = tl.program_id(0) // H, tl.program_id(0) % H
    row, place = find_tile(query_start, sequences, chunk, CHUNK, SPARE_CHUNKS)
    start, count, slot, has_past = load_sequence(query_start, lengths, slots, row)
    cut, _ = load_snapshot(snapshot_after, snapshot_slots, row)
    cut = tl.minimum(cut, count)
    past_cut = place - tl.cdiv(cut, CHUNK)
    first = tl.where(past_cut < 0, place * CHUNK, cut + past_cut * CHUNK)
    end = tl.where(past_cut < 0, cut, count)
    if (place < 0) | (first >= end):
        return

    q, k, v, decay, beta, _gate = inputs
    conv, a_log, dt_bias, _norm = weights
    BLOCK_K: tl.constexpr = dot_size(K)
    BLOCK_V: tl.constexpr = dot_size(V)
    steps = tl.arange(0, CHUNK)[:, None]
    real = first + steps < end
    token = start + first + steps
    keys, values = tl.arange(0, BLOCK_K)[None, :], tl.arange(0, BLOCK_V)[None, :]
    CHANNELS: tl.constexpr = H * (2 * K + V)
    span = (start, first, end, slot, has_past)
    operand: tl.constexpr = chunks.k.dtype.element_ty
    places = head.to(tl.int64) * tokens + token

    value = _convolve(v, history, conv, span, head, 2 * H * K, V, CHANNELS, TAPS, CHUNK)
    tl.store(chunks.v + places * BLOCK_V + values, value, real)
    query = unit(_convolve(q, history, conv, span, head, 0, K, CHANNELS, TAPS, CHUNK))
    key = unit(_convolve(k, history, conv, span, head, H * K, K, CHANNELS, TAPS, CHUNK))
    query, key = query.to(operand), key.to(operand)
    strength = tl.load(beta.base + token * beta.stride + head, real, 0.0)
    strength = sigmoid(strength.to(tl.float32))
    bias = tl.load(dt_bias + head * K + tl.broadcast_to(keys, key.shape), keys < K, 0.0)
    z = tl.load(decay.base + token * decay.stride + head * K + keys, real & (keys < K), 0.0)
    g = tl.where(real, log2_decay(z.to(tl.float32) + bias, tl.load(a_log + head), LOWER_BOUND), 0.0)

    # This factor compounds along the whole sequence, so it alone is summed before g is rounded.
    retained = chunks.retained + tl.program_id(0).to(tl.int64) * BLOCK_K + keys
    tl.store(retained, tl.exp2(tl.sum(g, 0, keep_dims=True)))
    g = tl.where(g < _NOTHING_RETAINED, _NOTHING_RETAINED, g).to(operand)

    attention, inverse = _merge_blocks(query, key, g, strength)
    others = tl.arange(0, CHUNK)[None, :]
    solver = (inverse * tl.sum(strength, 1)[None, :]).to(operand)
    tl.store(chunks.attention + places * CHUNK + others, attention, real)
    tl.store(chunks.solver + places * CHUNK + others, solver, real)

    key_cells = places * BLOCK_K + keys
    from_start = _decay_over(others <= steps, g)
    tl.store(chunks.q + key_cells, query * from_start, real)
    tl.store(chunks.erases + key_cells, dot(solver, -key * from_start), real)
    tl.store(chunks.k + key_cells, key * _decay_over(others > steps, g), real)


@triton.jit
def _decay_over(chosen: tl.tensor, g: tl.tensor) -> tl.tensor:
    """Returns, as row i, the decay over the tokens j that have `chosen[i, j]`."""
    return tl.exp2(dot(tl.where(chosen, 1.0, 0.0).to(g.dtype), g)).to(g.dtype)


@triton.jit
def _merge_blocks(
    query: tl.tensor, key: tl.tensor, g: tl.tensor, strength: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the chunk's attention, and the inverse of its triangular system."""
    CHUNK: tl.constexpr = query.shape[0]
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    attention = tl.where(i == j, dot(query, tl.trans(key)), 0.0)
    inverse = tl.where(i == j, 1.0, 0.0).to(g.dtype)

    for level in tl.static_range(_log2(CHUNK)):
        # A later block's tokens decay from the border, and an earlier block's up to it.
        is_later = (i >> level) % 2 == 1
        to_border = _decay_over(((i ^ j) >> level == 0) & (is_later == (j <= i)), g)
        queries, keys = query * to_border, key * to_border

        across = ((i ^ j) >> level == 1) & is_later
        attention = tl.where(across, dot(queries, tl.trans(keys)), attention)
        coupling = tl.where(across, strength * dot(keys, tl.trans(keys)), 0.0).to(g.dtype)
        if level > 0:
            coupling = dot(dot(inverse, coupling).to(g.dtype), inverse).to(g.dtype)
        inverse = tl.where(across, -coupling, inverse)
    return attention, inverse


@triton.constexpr_function
def _log2(size: int) -> int:
    return size.bit_length() - 1


@triton.jit
def _convolve(
    x: Rows,
    history: History,
    conv: tl.tensor,
    span: tl.tuple,
    head: tl.tensor,
    FIRST_CHANNEL: tl.constexpr,
    SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    """Returns silu(conv(x)) for one head of a chunk, and zeros past the chunk's end."""
    BLOCK: tl.constexpr = dot_size(SIZE)
    start, first, end, slot, has_past = span
    positions = first + tl.arange(0, CHUNK)[:, None]
    columns = head * SIZE + tl.arange(0, BLOCK)[None, :]
    inside = tl.arange(0, BLOCK)[None, :] < SIZE
    wanted = (positions < end) & inside
    # At full height, the weights are loaded in the tile's own layout and need no exchange.
    channels = tl.broadcast_to(FIRST_CHANNEL + columns, [CHUNK, BLOCK])

    newest = x.base + (start + positions) * x.stride + columns
    mixed = tl.zeros([CHUNK, BLOCK], tl.float32)
    for age in tl.static_range(TAPS):
        weight = tl.load(conv + channels + (TAPS - 1 - age) * CHANNELS, inside, 0.0)
        raw = tl.load(newest - age * tl.cast(x.stride, tl.int64), wanted & (positions >= age), 0.0)
        mixed += raw.to(tl.float32) * weight
    if has_past & (first < TAPS - 1):
        for old_tap in range(TAPS - 1):
            kept = positions + old_tap
            old_weight = tl.load(conv + old_tap * CHANNELS + channels, inside, 0.0)
            old = tl.load(
                history_at(history, slot, kept, channels), wanted & (kept < TAPS - 1), 0.0
            )
            mixed += old.to(tl.float32) * old_weight
    return mixed * sigmoid(mixed)
