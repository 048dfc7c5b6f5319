"""Carries each head's state along its sequence, chunk by chunk: a KDA prefill's second launch.

The state [V, K] stays in registers and is always a product's left operand. So each warp keeps its
own value rows throughout, and only the output norm crosses warps.
"""

import triton
import triton.language as tl

from k3_kernels.kda.triton_chunks import SPARE_CHUNKS, Chunks
from k3_kernels.kda.triton_head import (
    PER_STEP,
    History,
    Inputs,
    Weights,
    load_sequence,
    load_snapshot,
    load_window,
    store_history,
    writes_slot,
)
from k3_kernels.triton_layout import Rows, dot_size
from k3_kernels.triton_numerics import dot, sigmoid, store


@triton.jit(do_not_specialize=[*PER_STEP, "tentative", "tokens"])
def scan_chunks(
    out: tl.tensor,
    chunks: Chunks,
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
    tokens: tl.int32,
    eps: tl.float32,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    TAPS: tl.constexpr,
    CHUNK: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    row, head = tl.program_id(0), tl.program_id(1)
    start, count, slot, has_past = load_sequence(query_start, lengths, slots, row)
    if count <= 0:
        return
    cut, snapshot = load_snapshot(snapshot_after, snapshot_slots, row)
    cut = tl.minimum(cut, count)

    q, k, v, _decay, _beta, gate = inputs
    BLOCK_K: tl.constexpr = dot_size(K)
    BLOCK_V: tl.constexpr = dot_size(V)
    steps = tl.arange(0, CHUNK)
    keys, values = tl.arange(0, BLOCK_K), tl.arange(0, BLOCK_V)
    cells = (head * V + values[:, None]) * K + keys[None, :]
    is_cell = (values[:, None] < V) & (keys[None, :] < K)
    state = tl.load(states.base + slot * states.stride + cells, is_cell & has_past, 0.0)
    state = state.to(tl.float32)
    scale = tl.load(weights.norm + values[None, :], values[None, :] < V, 0.0)
    operand: tl.constexpr = chunks.k.dtype.element_ty

    # Segment 0 ends at the snapshot, and segment 1 with the sequence.
    for segment in range((cut == 0).to(tl.int32), 2):
        begin, end = tl.where(segment == 0, 0, cut), tl.where(segment == 0, cut, count)
        first_chunk = start // CHUNK + SPARE_CHUNKS * row + tl.cdiv(begin, CHUNK)
        for index in tl.range(tl.cdiv(end - begin, CHUNK), num_stages=STAGES):
            positions = begin + index * CHUNK + steps[:, None]
            real, token = positions < end, start + positions
            places = head.to(tl.int64) * tokens + token
            key_cells = places * BLOCK_K + keys[None, :]
            chunk_cells = places * CHUNK + steps[None, :]
            whole = ((first_chunk + index) * H + head) * BLOCK_K + keys

            # Each tile is loaded where it is used: before Hopper, operands pass through registers.
            chunk_v = tl.load(chunks.v + places * BLOCK_V + values[None, :], real, 0.0)
            solver = tl.load(chunks.solver + chunk_cells, real, 0.0)
            writes = dot(tl.trans(chunk_v), tl.trans(solver))
            before = state.to(operand)
            erases = tl.load(chunks.erases + key_cells, real, 0.0)
            updates = dot(before, tl.trans(erases), writes).to(operand)
            read = dot(before, tl.trans(tl.load(chunks.q + key_cells, real, 0.0)))
            read = dot(updates, tl.trans(tl.load(chunks.attention + chunk_cells, real, 0.0)), read)
            state *= tl.load(chunks.retained + whole)[None, :]
            state = dot(updates, tl.load(chunks.k + key_cells, real, 0.0), state)

            columns, wanted = head * V + values[None, :], real & (values[None, :] < V)
            opening = tl.load(gate.base + token * gate.stride + columns, wanted, 0.0)
            read = tl.trans(read) * K**-0.5
            read *= tl.rsqrt(tl.sum(read * read, 1, keep_dims=True) / V + eps)
            read *= scale * sigmoid(opening.to(tl.float32))
            store(out + token * (H * V) + columns, read, wanted)

        if (segment == 0) | writes_slot(tentative, row):
            target = tl.where(segment == 0, snapshot, slot)
            span = (start, end, slot, has_past)
            _save_history(q, history, span, target, head, 0, K, TAPS)
            _save_history(k, history, span, target, head, H * K, K, TAPS)
            _save_history(v, history, span, target, head, 2 * H * K, V, TAPS)
            store(states.base + target * states.stride + cells, state, is_cell)


@triton.jit
def _save_history(
    x: Rows,
    history: History,
    span: tl.tuple,
    target: tl.tensor,
    head: tl.tensor,
    FIRST_CHANNEL: tl.constexpr,
    SIZE: tl.constexpr,
    TAPS: tl.constexpr,
) -> None:
    start, end, slot, has_past = span
    columns = head * SIZE + tl.arange(0, dot_size(SIZE))[None, :]
    inside = tl.arange(0, dot_size(SIZE))[None, :] < SIZE
    channels = FIRST_CHANNEL + columns
    window = load_window(x, history, start, slot, has_past, end, columns, channels, inside, TAPS)
    # After fewer tokens than taps, old rows move within the slot.
    tl.debug_barrier()
    store_history(history, target, window, channels, inside, TAPS)
