"""A whole site in one launch: add, bank, score, online softmax and norm."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from k3_kernels.attn_res.triton_site import advance_sum, score, store_normed
from k3_kernels.library import library_op
from k3_kernels.triton_layout import Rows, Stack, rows, stack
from k3_kernels.triton_runtime import current_gpu


@library_op("triton_attn_res", mutates=("out", "running_sum", "bank"))
def mix_in_one_pass(
    out: Tensor,
    running_sum: Tensor,
    bank: Tensor,
    delta: Tensor | None,
    query: Tensor,
    norm_weight: Tensor,
    banked: int,
    appends: bool,
    eps: float,
) -> None:
    gpu = current_gpu()
    tokens, width = running_sum.shape
    block = triton.next_power_of_2(width)
    # While each token has a processor to itself, the time is a chain of memory latencies, which
    # wide tiles shorten. Beyond that, narrow tiles let two programs share a processor.
    alone = tokens <= gpu.processors
    _mix_in_one_pass[(tokens,)](
        out,
        rows(running_sum),
        stack(bank),
        None if delta is None else rows(delta),
        query,
        norm_weight,
        banked,
        int(appends),
        eps,
        WIDTH=width,
        BLOCK=block,
        ENTRIES=4 if alone and banked > 1 else 1,
        OVERLAP=gpu.overlaps_launches,
        num_warps=gpu.warps(block, per_thread=16 if alone else 32),
        **({"launch_pdl": True} if gpu.overlaps_launches else {}),
    )


@triton.jit(do_not_specialize=["banked", "appends"])
def _mix_in_one_pass(
    out: tl.tensor,
    running_sum: Rows,
    bank: Stack,
    delta: Rows,
    query: tl.tensor,
    norm_weight: tl.tensor,
    banked: tl.int32,
    appends: tl.int32,
    eps: tl.float32,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ENTRIES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)[None, :]
    inside = columns < WIDTH
    entries = tl.arange(0, ENTRIES)[:, None]
    token_bank = bank.base + token * bank.outer_stride
    if OVERLAP:
        gdc_wait()

    # The first tile of the bank is in flight together with the sum.
    tile = _load_entries(token_bank, bank.stride, entries, banked, columns, inside)
    direction = tl.load(query + columns, inside, 0.0)
    mixed = advance_sum(running_sum, delta, bank, token, banked, appends, columns, inside)
    peak = score(mixed, direction, eps, WIDTH)
    mass = tl.full([1, 1], 1.0, tl.float32)

    for first in range(0, banked, ENTRIES):
        sources = tile.to(tl.float32)
        scores = score(sources, direction, eps, WIDTH)
        scores = tl.where(first + entries < banked, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 0, keep_dims=True))
        kept, weights = tl.exp(peak - new_peak), tl.exp(scores - new_peak)
        mixed = kept * mixed + tl.sum(weights * sources, 0, keep_dims=True)
        mass = kept * mass + tl.sum(weights, 0, keep_dims=True)
        peak = new_peak
        following = first + ENTRIES + entries
        tile = _load_entries(token_bank, bank.stride, following, banked, columns, inside)

    if OVERLAP:
        gdc_launch_dependents()
    store_normed(out + token * WIDTH, mixed * (1 / mass), norm_weight, eps, columns, WIDTH)


@triton.jit
def _load_entries(
    token_bank: tl.tensor,
    stride: tl.tensor,
    entries: tl.tensor,
    banked: tl.tensor,
    columns: tl.tensor,
    inside: tl.tensor,
) -> tl.tensor:
    pointers = token_bank + entries.to(tl.int64) * stride + columns
    return tl.load(pointers, (entries < banked) & inside, 0.0, eviction_policy="evict_first")
