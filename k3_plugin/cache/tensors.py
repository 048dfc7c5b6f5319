"""Copies between a host's cache tensors and records.

On a GPU this goes through pinned memory on a side stream.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

from k3_plugin.cache.pieces import PAGE_TOKENS, Kind, Layout, Piece, within
from k3_plugin.cache.record import HEADER_BYTES, Record, payload_arrays
from k3_plugin.errors import K3Error
from k3_plugin.model.config import K3Config

_AS_INTEGERS = {2: torch.int16, 4: torch.int32}

# For each layer that a rank holds, in order, views of the host's memory:
PageViews = Sequence[Tensor]  # [64, row width]
StateViews = Sequence[tuple[Tensor, Tensor]]  # [rows, all q | all k | all v] and [heads, V, K]


@dataclass(frozen=True)
class RankPart:
    """What one rank holds. A stage's ranks have the same pages, so the first writes them."""

    pages: Piece
    state: Piece

    @classmethod
    def of(cls, config: K3Config, layers: Sequence[int], rank: int, ranks: int) -> "RankPart":
        """`layers` are the stage's, numbered over the whole model."""
        first, heads = min(layers), config.kda.heads // ranks
        kda_before = sum(layer < first for layer in config.kda_layers)
        kda_here = len(config.kda_layers.intersection(layers))
        mla_before, mla_here = first - kda_before, len(layers) - kda_here
        return cls(
            Piece(Kind.PAGE, range(mla_before, mla_before + mla_here)),
            Piece(
                Kind.STATE,
                range(kda_before, kda_before + kda_here),
                range(rank * heads, (rank + 1) * heads),
            ),
        )

    @property
    def writes_pages(self) -> bool:
        return self.state.heads.start == 0 and bool(self.pages.cells)


@dataclass(frozen=True)
class Views:
    """A rank's part of one page or snapshot. `layers[l][a]` is array a of layer l, heads first."""

    held: Piece
    layers: Sequence[Sequence[Tensor]]

    @classmethod
    def of_page(cls, part: RankPart, rows: PageViews) -> "Views":
        return cls(part.pages, [[layer[None]] for layer in rows])

    @classmethod
    def of_state(cls, part: RankPart, slots: StateViews) -> "Views":
        return cls(
            part.state,
            [
                [state, history.unflatten(1, (3, len(state), -1)).permute(2, 0, 1, 3)]
                for history, state in slots
            ],
        )

    def select(self, piece: Piece, array: int) -> list[Tensor]:
        heads = within(piece.heads, self.held.heads)
        views = [layer[array] for layer in self.layers[within(piece.layers, self.held.layers)]]
        return [view[heads].view(_AS_INTEGERS[view.itemsize]) for view in views]


def check_layout(layout: Layout, part: RankPart, rows: PageViews, slots: StateViews) -> None:
    """Run once on a sample page and slot, since a cache that we misread would restore wrong."""
    heads, size = len(part.state.heads), layout.head_size
    found = [(tuple(t.shape), str(t.dtype)) for t in (*rows, *(t for slot in slots for t in slot))]
    known = [((PAGE_TOKENS, layout.row_width), f"torch.{layout.page_dtype}")] * len(
        part.pages.layers
    ) + [
        ((layout.history_rows, 3 * heads * size), f"torch.{layout.history_dtype}"),
        ((heads, size, size), f"torch.{layout.state_dtype}"),
    ] * len(part.state.layers)
    if found != known:
        raise unknown_layout(
            f"it has {len(found)} of {sorted(set(found))}, not {len(known)} of {sorted(set(known))}"
        )


def unknown_layout(what: str) -> K3Error:
    return K3Error(
        f"The tiered cache does not know this host's cache layout: {what}. Unset K3_CACHE_DIR."
    )


def capture(layout: Layout, views: Views, piece: Piece) -> Callable[[], Record]:
    """Start copying a piece out. The host may reuse its memory at once; the result may wait."""
    size = HEADER_BYTES + layout.payload_bytes(piece)
    device = views.layers[0][0].device
    if device.type == "cpu":
        record = np.empty(size, np.uint8)
        for number, array in enumerate(payload_arrays(record, layout, piece)):
            # NumPy, since torch would start a second team of threads beside the model's.
            for target, view in zip(array, views.select(piece, number), strict=True):
                np.copyto(target, view.numpy())
        return lambda: record

    arrays = (torch.stack(views.select(piece, n)) for n in range(len(layout.arrays(piece))))
    gathered = torch.cat([array.flatten().view(torch.uint8) for array in arrays])
    pinned, side = torch.empty(size, dtype=torch.uint8, pin_memory=True), _side_stream(device)
    side.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(side):
        pinned[HEADER_BYTES:].copy_(gathered, non_blocking=True)
    gathered.record_stream(side)
    arrived = side.record_event()

    def finish() -> Record:
        arrived.synchronize()
        return pinned.numpy().copy()  # the RAM tier keeps it, and pinned memory is scarce

    return finish


def mark_ready(device: torch.device) -> None:
    """Make later `place` calls follow all that the host has queued, such as zeroing new blocks."""
    if device.type != "cpu":
        _side_stream(device).wait_stream(torch.cuda.current_stream(device))


def place(layout: Layout, views: Views, piece: Piece, record: Record, wanted: Piece) -> None:
    """Copy in what a record has of `wanted`. It is in the host's memory when this returns."""
    part, device = piece.overlap(wanted), views.layers[0][0].device
    for number, array in enumerate(payload_arrays(record, layout, piece)):
        array = array[within(part.layers, piece.layers), within(part.heads, piece.heads)]
        targets = views.select(part, number)
        if device.type == "cpu":
            for target, values in zip(targets, array, strict=True):
                np.copyto(target.numpy(), values)
            continue
        with torch.inference_mode(), torch.cuda.stream(side := _side_stream(device)):
            pinned = torch.empty(array.shape, dtype=targets[0].dtype, pin_memory=True)
            np.copyto(pinned.numpy(), array)
            for target, staged in zip(targets, pinned.to(device, non_blocking=True), strict=True):
                target.copy_(staged)
            side.synchronize()


@cache
def _side_stream(device: torch.device) -> "torch.cuda.Stream":
    return torch.cuda.Stream(device)
