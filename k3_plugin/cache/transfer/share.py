"""Works out what one rank holds, and which of that it stores.

Tensor-parallel ranks hold copies of the same pages, so they take turns at storing them. A rank
stores its part of a snapshot only after its own pages. A complete snapshot thus has all its pages.
"""

import math

from k3_plugin.cache.format.arrays import Layout
from k3_plugin.cache.format.regions import Kind, Region


class Share:
    def __init__(
        self, layout: Layout, layers: range, rank: int, ranks: int, local_ranks: int | None = None
    ) -> None:
        """`local_ranks` counts all of the server's ranks on this machine. None means every one."""
        self.name = f"{layers.start}-{layers.stop}.{rank}/{ranks}"
        own, draft = (
            layout.regions_of(layers, rank, ranks),
            layout.draft_region(layers, rank, ranks),
        )
        self.held = {kind: [region] if region.cells else [] for kind, region in own.items()}
        self._pages, self.snapshot = list(self.held[Kind.PAGE]), list(self.held[Kind.STATE])
        self._rank, self._ranks = rank, ranks
        # Each machine's disk gets every page. So many neighbouring ranks surely share a machine.
        self._neighbours = math.gcd(ranks, local_ranks or ranks)
        # With no part of the snapshot, a rank cannot hold it back. Then one stores every page.
        self._takes_turns = bool(self.snapshot)
        self._draft_pages: list[Region] = []
        if draft:
            self.held[draft.kind].append(draft)
            is_first_here = rank % self._neighbours == 0
            if is_first_here or draft != layout.draft_region(layers, rank - 1, ranks):  # no copy
                (self._draft_pages if draft.kind == Kind.PAGE else self.snapshot).append(draft)
        self.writes_pages = bool(self.page_for_disk(rank if self._takes_turns else 0))

    def page_for_disk(self, index: int) -> list[Region]:
        """Return the regions of a chain's page that this rank writes to its machine's disk."""
        return self._page(index, self._neighbours)

    def page_for_remote(self, index: int) -> list[Region]:
        """Return those that it uploads, which it has always written to disk too."""
        return self._page(index, self._ranks)

    def _page(self, index: int, writers: int) -> list[Region]:
        turn = index if self._takes_turns else 0
        return (self._pages if (turn - self._rank) % writers == 0 else []) + self._draft_pages
