"""Describes where each sequence's new tokens lie in a flat batch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, takewhile
from typing import NamedTuple

import torch
from torch import Tensor


class Span(NamedTuple):
    row: int
    tokens: slice
    past: int


@dataclass(frozen=True, slots=True)
class Sequences:
    """One step's sequences. Sequence b owns tokens `query_start[b]:query_start[b + 1]`.

    Hosts pad a batch for CUDA graphs. A sequence with no tokens or with length 0 is padding, as is
    every token from `query_start[-1]` on. Padding changes no cache, and its output is undefined.
    """

    query_start: Tensor  # int32 [B + 1]
    lengths: Tensor  # int32 [B], new tokens included
    # These are known without reading the device. Under a CUDA graph they keep their captured value.
    num_decodes: int  # this many leading sequences have at most one new token; later ones may too
    max_query_len: int  # an upper bound
    max_length: int  # an upper bound

    @classmethod
    def of(
        cls, new: Sequence[int], past: Sequence[int], device: torch.device | str = "cpu"
    ) -> "Sequences":
        lengths = [n + p for n, p in zip(new, past, strict=True)]
        return cls(
            query_start=torch.tensor([0, *accumulate(new)], dtype=torch.int32, device=device),
            lengths=torch.tensor(lengths, dtype=torch.int32, device=device),
            num_decodes=len(list(takewhile(lambda n: n <= 1, new))),
            max_query_len=max(new, default=0),
            max_length=max(lengths, default=0),
        )

    def spans(self) -> Iterator[Span]:
        """Yields the real sequences. This waits for the device, so no GPU kernel uses it."""
        starts = self.query_start.tolist()
        for row, length in enumerate(self.lengths.tolist()):
            start, end = starts[row], starts[row + 1]
            if end > start and length > 0:
                yield Span(row, slice(start, end), length - (end - start))
