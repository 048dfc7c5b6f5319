"""Picks, for each new token, the `top_k` cached tokens that it attends to. Returns a `Selection`.

query    [T, J, D]
weights  [T, J]
rows     [T, W]       the new tokens' cache rows, which the op adds. The last D values are the key κ

score(t, s) = Σ_j weights[t, j] · ReLU(query[t, j] · κ_s)          for s ≤ t

Only the order counts, so nothing is scaled. Of equal scores the later position wins, and -0 equals
0. NaN counts as infinity, so that it shows in the output. A token need not pick itself.
In fp8 pages, κ is rounded with the rest of its row, and is scored as stored.
"""

import math
from typing import NamedTuple

from torch import Tensor


class Selection(NamedTuple):
    """The picked rows: `slots[t, : counts[t]]` for token t, in order of position, then zeros."""

    slots: Tensor  # int32 [T, at most top_k], into `Slots.rows`
    counts: Tensor  # int32 [T]; 0 for padding


class Slots(NamedTuple):
    """A paged cache as pages of one row: `pages[p, i]` is `rows[p * page_step + i * row_step]`."""

    rows: Tensor  # [slots, 1, W]
    page_step: int
    row_step: int

    @classmethod
    def of(cls, pages: Tensor) -> "Slots":
        """Views `pages` as slots. Some are not rows, since a host may leave gaps between pages."""
        count, size, width = pages.shape
        unit = math.gcd(pages.stride(0), pages.stride(1))
        page_step, row_step = pages.stride(0) // unit, pages.stride(1) // unit
        slots = (count - 1) * page_step + (size - 1) * row_step + 1
        if slots >= 2**31:
            raise ValueError(
                f"a cache of shape {list(pages.shape)} and strides {pages.stride()} "
                "has more slots than int32 can count"
            )
        return cls(pages.as_strided((slots, 1, width), (unit, unit, 1)), page_step, row_step)

    def at(self, table_row: Tensor, positions: Tensor, page_size: int) -> Tensor:
        pages = table_row[positions // page_size]
        return pages * self.page_step + positions % page_size * self.row_step
