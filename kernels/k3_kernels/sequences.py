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


class Prefills(NamedTuple):
    """Bounds the run of sequences from the first with several new tokens to the last such one.

    Kernels size a prefill's work by this, as a decoding sequence beside it may be far longer.
    """

    first_row: int
    end_row: int
    first_token: int
    end_token: int
    longest: int  # an upper bound on their lengths
    total_length: int  # and one on the sum of their lengths

    @classmethod
    def of(cls, new: Sequence[int], lengths: Sequence[int]) -> "Prefills | None":
        if not (rows := [row for row, count in enumerate(new) if count > 1]):
            return None
        first, end = rows[0], rows[-1] + 1
        own = lengths[first:end]
        return cls(first, end, sum(new[:first]), sum(new[:end]), max(own), sum(own))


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
    prefills: Prefills | None = None  # where known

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
            prefills=Prefills.of(new, lengths),
        )

    def bound_prefills(self, tokens: int) -> Prefills:
        """Returns `prefills`, or else a run that takes in all but the leading decodes."""
        rows, first = len(self.lengths), self.num_decodes
        total_length = (rows - first) * self.max_length
        return self.prefills or Prefills(first, rows, 0, tokens, self.max_length, total_length)

    def spans(self) -> Iterator[Span]:
        """Yields the real sequences. This waits for the device, so no GPU kernel uses it."""
        starts = self.query_start.tolist()
        for row, length in enumerate(self.lengths.tolist()):
            start, end = starts[row], starts[row + 1]
            if end > start and length > 0:
                yield Span(row, slice(start, end), length - (end - start))
