"""Runs a whole site in one launch: the add, the bank write, the softmax mix and the norm."""

import triton
import triton.language as tl
from triton import next_power_of_2
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from k3_kernels.attn_res.triton_site import Site, advance_sum, score, store_normed
from k3_kernels.triton_runtime import current_gpu


def mix_in_one_pass(site: Site, banked: int, appends: bool) -> None:
    gpu = current_gpu()
    tokens, width = site.out.shape
    # While each token has a processor to itself, the time is a chain of memory latencies, which
    # wide tiles shorten. Beyond that, narrow tiles let two programs share a processor.
    alone = tokens <= gpu.processors
    tiles = gpu.tiles("attn_res_few" if alone else "attn_res_many", site.out.dtype)
    _mix_in_one_pass[(tokens,)](
        site=site,
        banked=banked,
        appends=int(appends),
        WIDTH=width,
        ENTRIES=tiles["entries"] if banked > 1 else 1,
        OVERLAP=gpu.overlaps_launches,
        num_warps=gpu.warps(next_power_of_2(width), tiles["per_thread"]),
        **({"launch_pdl": True} if gpu.overlaps_launches else {}),
    )


@triton.jit(do_not_specialize=["banked", "appends"])
def _mix_in_one_pass(
    site: Site,
    banked: tl.int32,
    appends: tl.int32,
    WIDTH: tl.constexpr,
    ENTRIES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, next_power_of_2(WIDTH))[None, :]
    inside = columns < WIDTH
    entries = tl.arange(0, ENTRIES)[:, None]
    token_bank = site.bank.base + token * site.bank.outer_stride
    if OVERLAP:
        gdc_wait()

    # The first tile of the bank is in flight together with the sum.
    tile = _load_entries(token_bank, site.bank.stride, entries, banked, columns, inside)
    query = tl.load(site.query + columns, inside, 0.0)
    mixed = advance_sum(site, token, banked, appends, columns, inside)
    peak = score(mixed, query, site.eps, WIDTH)
    mass = tl.full([1, 1], 1.0, tl.float32)

    for first in range(0, banked, ENTRIES):
        sources = tile.to(tl.float32)
        scores = score(sources, query, site.eps, WIDTH)
        scores = tl.where(first + entries < banked, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 0, keep_dims=True))
        kept, weights = tl.exp(peak - new_peak), tl.exp(scores - new_peak)
        mixed = kept * mixed + tl.sum(weights * sources, 0, keep_dims=True)
        mass = kept * mass + tl.sum(weights, 0, keep_dims=True)
        peak = new_peak
        following = first + ENTRIES + entries
        tile = _load_entries(token_bank, site.bank.stride, following, banked, columns, inside)

    if OVERLAP:
        gdc_launch_dependents()
    store_normed(site, token, mixed * (1 / mass), columns, WIDTH)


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
