"""Finds tokens in one of vLLM's attention caches, which context parallelism deals out to ranks."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from k3_plugin.cache.api import PAGE_TOKENS, Array, UnknownLayoutError

NULL_BLOCK = 0  # stands in a table for the tokens that a sliding window has left behind
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


class Share(NamedTuple):
    """The tokens that a rank holds: `run` of them in a row, in turn with the other ranks."""

    rank: int = 0
    ranks: int = 1
    run: int = 1


class Places(NamedTuple):
    """Where a rank keeps some tokens. `held` says which of them it has."""

    held: Tensor
    blocks: Tensor
    offsets: Tensor


def find_tokens(
    tokens: range, first: int, table: list[int], block_size: int, share: Share
) -> np.ndarray:
    """Return the three rows of `Places`, for those of `tokens` from `first` on."""
    positions = np.arange(max(tokens.start, first), tokens.stop)
    turn, within = np.divmod(positions, share.run)
    columns, offsets = np.divmod(turn // share.ranks * share.run + within, block_size)
    blocks = np.array(table)[columns]
    held = (turn % share.ranks == share.rank) & (blocks != NULL_BLOCK)
    return np.stack([positions - tokens.start, blocks, offsets])[:, held]


def as_runs(cache: Tensor, block_size: int) -> Tensor:
    """View a cache as [blocks, runs, heads, tokens, width], where no page spans two runs.

    vLLM gives it as [blocks, heads, tokens, width], but a backend may have cut each block up.
    """
    if cache.ndim == 4 and block_size % PAGE_TOKENS == 0:
        _, heads, tokens, width = cache.shape
        count, rest = divmod(block_size, tokens)
        if not rest and len(cache) % count == 0:
            runs = cache.unflatten(0, (-1, count))
            if tokens % PAGE_TOKENS == 0:
                return runs
            if cache.stride(0) == tokens * cache.stride(2):
                return runs.movedim(2, 1).view(-1, 1, heads, block_size, width)
    raise UnknownLayoutError(f"a cache of {list(cache.shape)} has {block_size}-token blocks")


@dataclass
class Pool:
    """One layer's memory for one array."""

    array: Array
    group: int  # vLLM puts layers in groups, and gives a request blocks in each
    runs: Tensor  # as `as_runs` gives it

    def page(self, table: list[int], index: int) -> Tensor:
        """View a page, if this rank holds all of its tokens."""
        _, count, _, tokens, _ = self.runs.shape
        column, offset = divmod(index * PAGE_TOKENS, count * tokens)
        run, start = divmod(offset, tokens)
        return self.shaped(self.runs[table[column], run, :, start : start + PAGE_TOKENS])

    def shaped(self, values: Tensor) -> Tensor:
        """View [heads, tokens, width] as the array, which may have no axis for heads."""
        return values.view(self.runs.dtype)[0 if len(self.array.shape) == 2 else slice(None)]

    def blank(self, tokens: int) -> Tensor:
        """Make [heads, tokens, width] of zeros. They are integers, as torch cannot index fp8."""
        _, _, heads, _, width = self.runs.shape
        return self._integers.new_zeros(heads, tokens, width)

    def read(self, places: Places, out: Tensor) -> None:
        out[:, places.held] = self._integers[self._index(places)].transpose(0, 1)

    def write(self, places: Places, values: Tensor) -> None:
        self._integers[self._index(places)] = values[:, places.held].transpose(0, 1)

    def zero(self, block: int) -> None:
        self._integers[block].zero_()

    @property
    def _integers(self) -> Tensor:
        return self.runs.view(_INTEGERS[self.runs.itemsize])

    def _index(self, places: Places) -> tuple[Tensor | slice, ...]:
        tokens = self.runs.shape[3]
        return places.blocks, places.offsets // tokens, slice(None), places.offsets % tokens
