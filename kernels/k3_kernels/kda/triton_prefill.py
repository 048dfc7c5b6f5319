"""Chunked KDA for a ragged batch: prepare every chunk in parallel, then scan each sequence."""

import torch
import triton
from torch import Tensor

from k3_kernels.kda import KdaCache, KdaInputs, KdaWeights
from k3_kernels.kda.triton_chunks import SPARE_CHUNKS, Chunks, prepare_chunks
from k3_kernels.kda.triton_head import History
from k3_kernels.kda.triton_scan import scan_chunks
from k3_kernels.triton_layout import dot_size, rows
from k3_kernels.triton_runtime import current_gpu


def prefill(
    out: Tensor,
    inputs: KdaInputs,
    weights: KdaWeights,
    cache: KdaCache,
    query_start: Tensor,
    lengths: Tensor,
) -> None:
    gpu = current_gpu()
    tokens, sequences, taps = len(out), len(lengths), len(weights.conv)
    _, heads, value_size, key_size = cache.state.shape
    block_k, block_v = dot_size(key_size), dot_size(value_size)
    # Under repeated keys the updates nearly cancel, and bf16 operands would lose the difference.
    # fp16 has three more bits at the same speed. Only values and the state can pass 1.
    operand, chunk = (torch.float16, 32) if out.dtype == torch.bfloat16 else (torch.float32, 16)
    stages = 1 if gpu.is_amd or operand == torch.float32 else 3 if gpu.is_roomy else 2
    count = tokens // chunk + SPARE_CHUNKS.value * sequences

    def per_token(width: int) -> Tensor:
        return out.new_empty(heads, tokens, width, dtype=operand)

    chunks = Chunks(
        q=per_token(block_k),
        k=per_token(block_k),
        erases=per_token(block_k),
        v=per_token(block_v),
        solver=per_token(chunk),
        attention=per_token(chunk),
        retained=out.new_empty(count, heads, block_k, dtype=torch.float32),
    )
    q, k, v, decay, beta, gate = map(rows, inputs)
    history = History(cache.history, *cache.history.stride())
    batch = (query_start, lengths, cache.slots, cache.snapshot_after, cache.snapshot_slots)
    sizes = {"H": heads, "K": key_size, "V": value_size, "TAPS": taps}
    blocks = {"BLOCK_K": block_k, "BLOCK_V": block_v, "CHUNK": chunk}

    prepare_chunks[(count * heads,)](
        chunks,
        *(q, k, v, decay, beta),
        *(weights.conv, weights.a_log, weights.dt_bias),
        history,
        *batch,
        sequences,
        tokens,
        LOWER_BOUND=weights.lower_bound,
        **sizes,
        **blocks,
        num_warps=4,
        num_stages=1,
    )
    scan_chunks[(sequences, heads)](
        out,
        chunks,
        *(q, k, v, gate),
        weights.norm_weight,
        history,
        rows(cache.state),
        *batch,
        tokens,
        weights.eps,
        **sizes,
        **blocks,
        BLOCK_TAPS=triton.next_power_of_2(taps),
        STAGES=stages,
        # A warp's tensor-core instructions take half as many rows as it has threads.
        num_warps=min(triton.cdiv(2 * block_v, gpu.warp_size), 8),
        **gpu.all_registers,
    )
