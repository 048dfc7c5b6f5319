"""Rectangles of layers and heads. They let ranks of any parallel layout share records."""

import re
from collections.abc import Iterable
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

import numpy as np

_NAME = re.compile(r"(page|state)\.(\d{1,4})-(\d{1,4})\.(\d{1,4})-(\d{1,4})", re.ASCII)
_REMEMBERED = 4096


class Kind(IntEnum):
    PAGE = 1  # 64 tokens of MLA rows
    STATE = 2  # a snapshot: the KDA state and convolution history after a page


class Region(NamedTuple):
    """Some layers and heads of a page or snapshot. A page counts as having one head.

    Layers are numbered within their kind, so layer 0 of a page is the model's first MLA layer.
    """

    kind: Kind
    layers: range
    heads: range = range(1)

    @property
    def name(self) -> str:
        kind, layers, heads = self
        return f"{kind.name.lower()}.{layers.start}-{layers.stop}.{heads.start}-{heads.stop}"

    @staticmethod
    @lru_cache(_REMEMBERED)
    def named(name: str) -> "Region | None":
        if not (match := _NAME.fullmatch(name)):
            return None
        edges = [int(edge) for edge in match.groups()[1:]]
        return Region(Kind[match[1].upper()], range(*edges[:2]), range(*edges[2:]))

    @property
    def cells(self) -> int:
        return len(self.layers) * len(self.heads)

    def overlap(self, other: "Region") -> "Region":
        if self == other:
            return self

        def common(a: range, b: range) -> range:
            return range(max(a.start, b.start), min(a.stop, b.stop))

        layers = common(self.layers, other.layers) if self.kind == other.kind else range(0)
        return Region(self.kind, layers, common(self.heads, other.heads))

    def inside(self, outer: "Region") -> tuple[slice, ...]:
        """Return the slices of layers and heads that pick this region out of a larger one."""
        pairs = (self.layers, outer.layers), (self.heads, outer.heads)
        return tuple(slice(ours.start - its.start, ours.stop - its.start) for ours, its in pairs)


def regions_named(names: Iterable[str]) -> list[Region]:
    """Return the regions among some names."""
    return [region for name in names if (region := Region.named(name))]


def covers(regions: Iterable[Region], *wanted: Region) -> bool:
    """Return whether the regions, taken together, hold every layer and head of all `wanted`."""
    return _covers(tuple(regions), wanted)


@lru_cache(_REMEMBERED)  # a prompt's thousands of pages are all cut alike
def _covers(regions: tuple[Region, ...], wanted: tuple[Region, ...]) -> bool:
    for part in wanted:
        held = np.zeros((len(part.layers), len(part.heads)), dtype=bool)
        for region in regions:
            if (common := region.overlap(part)).cells:
                held[common.inside(part)] = True
        if not held.all():
            return False
    return True


def cover_of(regions: Iterable[Region], wanted: Region) -> list[Region]:
    """Pick each region that holds some of `wanted` which those before it do not."""
    picked: list[Region] = []
    for region in regions:
        if not covers(picked, region.overlap(wanted)):
            picked.append(region)
    return picked
