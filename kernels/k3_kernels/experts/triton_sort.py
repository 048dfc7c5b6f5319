"""Sorts a batch's choices of expert into tiles that each belong to one expert, on the device.

A *choice* is an index into the flattened ids: `token * top_k + rank`. No atomics are used, so the
order is the same in every run.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton import next_power_of_2

_EXPERTS_PER_COUNTER = tl.constexpr(8)


class SortedChoices(NamedTuple):
    choices: Tensor  # int32 [tiles, size]; -1 fills an expert's last tile
    experts: Tensor  # int32 [tiles]
    used: Tensor  # int32 [1]; the tiles from here on are undefined


def sort_choices(ids: Tensor, experts: int, tile_size: int) -> SortedChoices:
    """Sorts a contiguous `ids` into tiles, and leaves out the ids outside `range(experts)`."""
    total = ids.numel()
    most = min(total, total // tile_size + experts)
    tiles = SortedChoices(ids.new_empty(most, tile_size), ids.new_empty(most), ids.new_empty(1))
    shared = {"counts": ids.new_empty(experts), "ids": ids, "total": total, "EXPERTS": experts}
    _count_choices[(triton.cdiv(experts, _EXPERTS_PER_COUNTER.value),)](**shared, BLOCK=512)
    _place_choices[(experts,)](**shared, tiles=tiles, TILE=tile_size, BLOCK=1024)
    return tiles


@triton.jit(do_not_specialize=["total"])
def _count_choices(
    counts: tl.tensor, ids: tl.tensor, total: tl.int32, EXPERTS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    experts = tl.program_id(0) * _EXPERTS_PER_COUNTER + tl.arange(0, _EXPERTS_PER_COUNTER)
    hits = tl.zeros([_EXPERTS_PER_COUNTER, BLOCK], tl.int32)
    for first in range(0, total, BLOCK):
        choices = first + tl.arange(0, BLOCK)[None, :]
        hits += (tl.load(ids + choices, choices < total, -1) == experts[:, None]).to(tl.int32)
    tl.store(counts + experts, tl.sum(hits, 1), experts < EXPERTS)


@triton.jit(do_not_specialize=["total"])
def _place_choices(
    tiles: SortedChoices,
    counts: tl.tensor,
    ids: tl.tensor,
    total: tl.int32,
    EXPERTS: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    expert = tl.program_id(0)
    others = tl.arange(0, next_power_of_2(EXPERTS))
    first_tile = tl.sum(tl.cdiv(tl.load(counts + others, others < expert, 0), TILE))
    count = tl.load(counts + expert)
    end_tile = first_tile + tl.cdiv(count, TILE)
    if expert == EXPERTS - 1:
        tl.store(tiles.used, end_tile)
    if count == 0:
        return

    placed = first_tile * TILE
    for first in range(0, total, BLOCK):
        choices = first + tl.arange(0, BLOCK)
        mine = tl.load(ids + choices, choices < total, -1) == expert
        places = placed + tl.cumsum(mine.to(tl.int32), 0) - 1
        tl.store(tiles.choices + places, choices, mine)
        tl.store(tiles.experts + places // TILE, expert, mine & (places % TILE == 0))
        placed += tl.sum(mine.to(tl.int32))
    rest = placed + tl.arange(0, TILE)
    tl.store(tiles.choices + rest, -1, rest < end_tile * TILE)
