"""The steps of a site that both schedules share. A program holds one token, as a tile [1, D]."""

from typing import NamedTuple

import triton
import triton.language as tl

from k3_kernels.triton_layout import Rows, Stack
from k3_kernels.triton_numerics import narrow, store


class Site(NamedTuple):
    """What one site reads and writes, as one kernel argument."""

    out: tl.tensor
    running_sum: Rows
    bank: Stack
    delta: Rows | None
    query: tl.tensor
    norm_weight: tl.tensor
    eps: float


@triton.jit
def advance_sum(
    site: Site,
    token: tl.tensor,
    banked: tl.tensor,
    appends: tl.tensor,
    columns: tl.tensor,
    inside: tl.tensor,
) -> tl.tensor:
    """Adds the site's delta, if any, banks the sum if the site appends, and returns it in fp32."""
    pointers = site.running_sum.base + token * site.running_sum.stride + columns
    total = tl.load(pointers, inside, 0.0)
    if site.delta is not None:
        step = tl.load(site.delta.base + token * site.delta.stride + columns, inside, 0.0)
        total = narrow(total.to(tl.float32) + step.to(tl.float32), total.dtype)

    # Several warps may hold one element of a narrow row. All must read it before one writes it.
    tl.debug_barrier()
    if appends:
        token_bank = site.bank.base + token * site.bank.outer_stride
        tl.store(token_bank + banked.to(tl.int64) * site.bank.stride + columns, total, inside)
        tl.store(pointers, 0.0, inside)
    elif site.delta is not None:
        tl.store(pointers, total, inside)
    return total.to(tl.float32)


@triton.jit
def score(sources: tl.tensor, query: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Scores sources [n, D] as [n, 1]. Its two sums are joined, so that warps exchange once."""
    sums = tl.sum(tl.join(sources * query, sources * sources), 1, keep_dims=True)
    product, squares = tl.split(sums)
    return product * tl.rsqrt(squares / WIDTH + eps)


@triton.jit
def store_normed(
    site: Site, token: tl.tensor, mixed: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> None:
    mixed = narrow(mixed, site.out.dtype.element_ty).to(tl.float32)
    scaled = mixed * tl.load(site.norm_weight + columns, columns < WIDTH, 0.0)
    scaled *= tl.rsqrt(tl.sum(mixed * mixed, 1, keep_dims=True) / WIDTH + site.eps)
    store(site.out + token * WIDTH + columns, scaled, columns < WIDTH)
