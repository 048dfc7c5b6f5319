"""The first launch of a KDA prefill: all that a chunk can know without the state.

Write D(i, j) for the product of exp(g) over the chunk's tokens after j, up to and including i.
From the state S at the chunk's start, token i writes u_i k_iᵀ and reads o_i:

    u_i = β_i (v_i - S (k_i D(i, start)) - Σ_{j<i} (k_i · k_j D(i, j)) u_j)
    o_i = S (q_i D(i, start)) + Σ_{j≤i} (q_i · k_j D(i, j)) u_j

The first line is a triangular system, with the solution u = writes - erases Sᵀ.

Tensor cores need D(i, j) as a factor of i times a factor of j. The usual quotient of running
products overflows within 18 tokens at K3's bound, and sooner with none. Instead, blocks of 1, 2,
4, … tokens are merged in pairs. For j in the earlier block and i in the later, D splits at their
border into two factors of at most 1. The same merge extends the system's inverse by block
substitution, which stays accurate where nearly equal keys ruin a power series. No step divides,
subtracts logarithms, or depends on the form of the decay.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from k3_kernels.kda.triton_head import (
    History,
    history_at,
    load_sequence,
    load_snapshot,
    retention,
    unit,
)
from k3_kernels.triton_layout import Rows, find_tile
from k3_kernels.triton_numerics import dot

# A snapshot cuts a sequence into two segments, and each may end with a partial chunk.
SPARE_CHUNKS = tl.constexpr(2)


class Chunks(NamedTuple):
    """What the scan needs. Rows are padded with zeros to the kernels' blocks."""

    queries: Tensor  # [H, T, K]: q_i D(i, start), not yet divided by sqrt(K)
    keys: Tensor  # [H, T, K]: k_j D(end, j)
    erases: Tensor  # [H, T, K]
    writes: Tensor  # [H, T, V]
    attention: Tensor  # [H, T, chunk]: q_i · k_j D(i, j)
    retained: Tensor  # fp32 [chunks, H, K]: D(end, start)


@triton.jit(
    do_not_specialize=[
        "query_start",
        "lengths",
        "slots",
        "snapshot_after",
        "snapshot_slots",
        "sequences",
        "tokens",
    ]
)
def prepare_chunks(
    chunks: Chunks,
    q: Rows,
    k: Rows,
    v: Rows,
    decay: Rows,
    beta: Rows,
    conv: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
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
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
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

    steps = tl.arange(0, CHUNK)[:, None]
    real = first + steps < end
    token = start + first + steps
    keys, values = tl.arange(0, BLOCK_K)[None, :], tl.arange(0, BLOCK_V)[None, :]
    CHANNELS: tl.constexpr = H * (2 * K + V)
    span = (start, first, end, slot, has_past)
    query = _convolve(q, history, conv, span, head, 0, K, CHANNELS, TAPS, BLOCK_K, CHUNK)
    key = _convolve(k, history, conv, span, head, H * K, K, CHANNELS, TAPS, BLOCK_K, CHUNK)
    z = tl.load(decay.base + token * decay.stride + head * K + keys, real & (keys < K), 0.0)
    z = z.to(tl.float32) + tl.load(dt_bias + head * K + keys, keys < K, 0.0)
    retained = tl.where(real, retention(z, tl.load(a_log + head), LOWER_BOUND), 1.0)
    strength = tl.load(beta.base + token * beta.stride + head, real, 0.0)
    strength = tl.sigmoid(strength.to(tl.float32))

    operand: tl.constexpr = chunks.keys.dtype.element_ty
    query, reading_key, key, retained, attention, inverse = _merge_blocks(
        unit(query), unit(key), retained, strength, operand
    )
    places = head.to(tl.int64) * tokens + token
    tl.store(chunks.queries + places * BLOCK_K + keys, query, real)
    tl.store(chunks.keys + places * BLOCK_K + keys, key, real)
    tl.store(chunks.attention + places * CHUNK + tl.arange(0, CHUNK)[None, :], attention, real)
    tl.store(chunks.erases + places * BLOCK_K + keys, dot(inverse, reading_key.to(operand)), real)
    # By now every row of `retained` is the whole chunk's.
    whole = chunks.retained + tl.program_id(0).to(tl.int64) * BLOCK_K + keys + 0 * steps
    tl.store(whole, retained, steps == 0)

    value = _convolve(v, history, conv, span, head, 2 * H * K, V, CHANNELS, TAPS, BLOCK_V, CHUNK)
    writes = dot(inverse, (strength * value).to(operand))
    tl.store(chunks.writes + places * BLOCK_V + values, writes, real)


@triton.jit
def _merge_blocks(
    query: tl.tensor,
    key: tl.tensor,
    retained: tl.tensor,
    strength: tl.tensor,
    operand: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Throughout, `query` and `reading_key` are decayed from the start of their token's block,
    `key` is decayed to its end, and `retained` is the decay over all of it.
    """
    CHUNK: tl.constexpr = query.shape[0]
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    attention = tl.where(i == j, tl.sum(query * key, 1, keep_dims=True), 0.0)
    inverse = tl.where(i == j, 1.0, 0.0).to(operand)
    query, reading_key = query * retained, key * retained * strength

    for level in tl.static_range(_log2(CHUNK)):
        across = ((i ^ j) >> level == 1) & (i > j)
        earlier = tl.trans(key.to(operand))
        attention = tl.where(across, dot(query.to(operand), earlier), attention)
        coupling = tl.where(across, dot(reading_key.to(operand), earlier), 0.0).to(operand)
        if level > 0:
            coupling = dot(dot(inverse, coupling).to(operand), inverse).to(operand)
        inverse = tl.where(across, -coupling, inverse)

        sibling = tl.gather(retained, tl.broadcast_to(i ^ (1 << level), retained.shape), 0)
        is_later = (i >> level) % 2 == 1
        query *= tl.where(is_later, sibling, 1.0)
        reading_key *= tl.where(is_later, sibling, 1.0)
        key *= tl.where(is_later, 1.0, sibling)
        retained *= sibling
    return query, reading_key, key, retained, attention, inverse


@triton.constexpr_function
def _log2(size: int) -> int:
    return size.bit_length() - 1


@triton.jit
def _convolve(
    x: Rows,
    history: History,
    conv: tl.tensor,
    span: tuple[tl.tensor, ...],
    head: tl.tensor,
    FIRST_CHANNEL: tl.constexpr,
    SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    """silu(conv(x)) for one head of a chunk, and zeros past the chunk's end."""
    start, first, end, slot, has_past = span
    positions = first + tl.arange(0, CHUNK)[:, None]
    columns = head * SIZE + tl.arange(0, BLOCK)[None, :]
    inside = tl.arange(0, BLOCK)[None, :] < SIZE
    wanted = (positions < end) & inside
    channels = FIRST_CHANNEL + columns

    mixed = tl.zeros([CHUNK, BLOCK], tl.float32)
    for tap in tl.static_range(TAPS):
        source = positions + (tap - (TAPS - 1))
        raw = tl.load(x.base + (start + source) * x.stride + columns, wanted & (source >= 0), 0.0)
        mixed += raw.to(tl.float32) * tl.load(conv + tap * CHANNELS + channels, inside, 0.0)
    if has_past & (first < TAPS - 1):
        for old_tap in range(TAPS - 1):
            kept = positions + old_tap
            old = tl.load(
                history_at(history, slot, kept, channels), wanted & (kept < TAPS - 1), 0.0
            )
            mixed += old.to(tl.float32) * tl.load(conv + old_tap * CHANNELS + channels, inside, 0.0)
    return mixed * tl.sigmoid(mixed)
