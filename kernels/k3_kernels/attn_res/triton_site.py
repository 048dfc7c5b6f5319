"""What both schedules do at every site. One program holds one token's row, as a tile [1, D]."""

import triton
import triton.language as tl

from k3_kernels.triton_layout import Rows, Stack
from k3_kernels.triton_numerics import narrow, store


@triton.jit
def advance_sum(
    running_sum: Rows,
    delta: Rows,
    bank: Stack,
    token: tl.tensor,
    banked: tl.tensor,
    appends: tl.tensor,
    columns: tl.tensor,
    inside: tl.tensor,
) -> tl.tensor:
    """Add `delta` unless it is None, bank the sum if this site appends, and return it in fp32."""
    pointers = running_sum.base + token * running_sum.stride + columns
    total = tl.load(pointers, inside, 0.0)
    if delta is not None:
        step = tl.load(delta.base + token * delta.stride + columns, inside, 0.0)
        total = narrow(total.to(tl.float32) + step.to(tl.float32), total.dtype)

    # Several warps may hold one element of a narrow row. All must read it before one writes it.
    tl.debug_barrier()
    if appends:
        entry = bank.base + token * bank.outer_stride + banked.to(tl.int64) * bank.stride
        tl.store(entry + columns, total, inside)
        tl.store(pointers, 0.0, inside)
    elif delta is not None:
        tl.store(pointers, total, inside)
    return total.to(tl.float32)


@triton.jit
def score(sources: tl.tensor, query: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """[n, 1] from sources [n, D]. Joined, the two sums share one exchange between warps."""
    sums = tl.sum(tl.join(sources * query, sources * sources), 1, keep_dims=True)
    product, squares = tl.split(sums)
    return product * tl.rsqrt(squares / WIDTH + eps)


@triton.jit
def store_normed(
    out: tl.tensor,
    mixed: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    mixed = narrow(mixed, out.dtype.element_ty).to(tl.float32)
    scaled = mixed * tl.load(weight + columns, columns < WIDTH, 0.0)
    scaled *= tl.rsqrt(tl.sum(mixed * mixed, 1, keep_dims=True) / WIDTH + eps)
    store(out + columns, scaled, columns < WIDTH)
