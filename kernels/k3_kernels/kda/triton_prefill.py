"""Runs a KDA prefill in two launches: prepare all chunks in parallel, then scan each sequence."""

import torch
import triton
from torch import Tensor

from k3_kernels.kda.triton_chunks import SPARE_CHUNKS, Chunks, prepare_chunks
from k3_kernels.kda.triton_head import Batch
from k3_kernels.kda.triton_scan import scan_chunks
from k3_kernels.triton_layout import dot_size, rows
from k3_kernels.triton_runtime import current_gpu


def prefill(out: Tensor, batch: Batch) -> None:
    gpu, tokens, sequences = current_gpu(), len(out), len(batch.lengths)
    _, heads, value_size, key_size = batch.cache.state.shape
    chunks = allocate_chunks(out, sequences, heads, key_size, value_size)
    count, chunk, block_v = len(chunks.retained), chunks.solver.shape[2], chunks.v.shape[2]
    shared = batch.arguments() | {"chunks": chunks, "tokens": tokens, "CHUNK": chunk}
    prepare_chunks[(count * heads,)](
        **shared,
        sequences=sequences,
        LOWER_BOUND=batch.weights.lower_bound,
        num_warps=gpu.tiles("kda_prepare", out.dtype)["warps"],
        num_stages=1,
    )
    scan_chunks[(sequences, heads)](
        **shared,
        out=out,
        tentative=batch.cache.tentative,
        states=rows(batch.cache.state),
        eps=batch.weights.eps,
        STAGES=gpu.tiles("kda_scan", out.dtype)["stages"],
        # A warp's tensor-core instructions take half as many rows as it has threads.
        num_warps=min(triton.cdiv(2 * block_v, gpu.warp_size), 8),
        **gpu.all_registers,
    )


def allocate_chunks(
    out: Tensor, sequences: int, heads: int, key_size: int, value_size: int
) -> Chunks:
    # Under repeated keys the updates nearly cancel, and bf16 operands would lose the difference.
    # fp16 has three more bits at the same speed. Only values and the state can pass 1.
    operand, chunk = (torch.float16, 32) if out.dtype == torch.bfloat16 else (torch.float32, 16)
    count, block_k = len(out) // chunk + SPARE_CHUNKS.value * sequences, dot_size(key_size)

    def per_token(width: int) -> Tensor:
        return out.new_empty(heads, len(out), width, dtype=operand)

    return Chunks(
        q=per_token(block_k),
        k=per_token(block_k),
        erases=per_token(block_k),
        v=per_token(dot_size(value_size)),
        solver=per_token(chunk),
        attention=per_token(chunk),
        retained=out.new_empty(count, heads, block_k, dtype=torch.float32),
    )
