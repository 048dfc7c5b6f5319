"""Brings the experts that a step picked from disk, while the step computes.

Experts run in windows of consecutive ids, and the next window is read while one runs. A long prompt
may pick more experts than memory holds, so reading them all at once would evict the first unused.
"""

import mmap
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from k3_kernels import pages

# Each window has up to this much to read. One token's experts of a K3 layer are 281 MB.
WINDOW_BYTES = 2**29
# A disk is fastest with several long reads in flight. The readers mostly sleep.
_READERS = 8
_PIECE_BYTES = 2**22


class Window(NamedTuple):
    start: int
    stop: int
    arriving: Tensor | None  # uint8 [stop - start]: the experts that may still be on their way


class _Reading(NamedTuple):
    later: list[int]  # the chosen experts that this window leaves to the next ones
    missing: list[int]
    pieces: list[Future[None]]


class Pager:
    def __init__(self, extents: Tensor, file: Path) -> None:
        """Takes the start and end address of each expert's tensors, as int64 [E, parts, 2]."""
        self.experts_read = 0
        self._count = len(extents)
        self._spans = cache(lambda expert: _merged(extents[expert].tolist()))
        self._in_memory = pages.is_cached if pages.reveals_cache(file) else pages.seems_attached
        self._begun: tuple[Tensor, _Reading] | None = None
        self._readers: ThreadPoolExecutor | None = None

    def begin(self, ids: Tensor) -> None:
        self._begun = ids, self._read(self._chosen(ids))

    def windows(self, ids: Tensor) -> Iterator[Window]:
        """Yields windows that cover all experts in order. Run each before asking for the next."""
        begun, self._begun = self._begun, None
        reading = begun[1] if begun and begun[0] is ids else self._read(self._chosen(ids))
        start = 0
        while start < self._count:
            later, missing, pieces = reading
            stop, arriving = later[0] if later else self._count, None
            if missing:
                arriving = torch.zeros(stop - start, dtype=torch.uint8, device="cpu")
                arriving[[expert - start for expert in missing]] = 1
            reading = self._read(later)
            yield Window(start, stop, arriving)
            for piece in pieces:
                piece.result()
            # An expert has to be picked again to earn its place beside the dense weights.
            for expert in missing:
                for span in self._spans(expert):
                    pages.evict_first(span)
            start = stop
        # Readers last for one call, so that no layer keeps idle threads and a fork finds none.
        if self._readers:
            self._readers.shutdown(wait=False)
            self._readers = None

    def _chosen(self, ids: Tensor) -> list[int]:
        return sorted(e for e in set(ids.flatten().tolist()) if 0 <= e < self._count)

    def _read(self, chosen: list[int]) -> _Reading:
        missing: list[int] = []
        size = taken = 0
        while taken < len(chosen) and size < WINDOW_BYTES:
            spans = self._spans(chosen[taken])
            if not all(map(self._in_memory, spans)):
                missing.append(chosen[taken])
                size += sum(map(len, spans))
            taken += 1
        self.experts_read += len(missing)
        pieces = [
            self._submit(range(start, min(start + _PIECE_BYTES, span.stop)))
            for expert in missing
            for span in self._spans(expert)
            for start in span[::_PIECE_BYTES]
        ]
        return _Reading(chosen[taken:], missing, pieces)

    def _submit(self, piece: range) -> Future[None]:
        self._readers = self._readers or ThreadPoolExecutor(_READERS, "k3-read-ahead")
        return self._readers.submit(pages.read_in, piece)


def _merged(extents: list[list[int]]) -> list[range]:
    spans: list[range] = []
    for start, end in sorted(extents):
        if spans and start - spans[-1].stop < mmap.PAGESIZE:
            spans[-1] = range(spans[-1].start, max(end, spans[-1].stop))
        else:
            spans.append(range(start, end))
    return spans
