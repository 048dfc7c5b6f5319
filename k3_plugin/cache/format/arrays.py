"""Describes the arrays in a host's cache, and works out the records that hold them."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import astuple, dataclass
from itertools import product
from typing import Any

from k3_plugin.cache.format.regions import Kind, Region
from k3_plugin.errors import K3Error

PAGE_TOKENS = 64
# Far below Valkey's 512 MB a value and S3's 5 GB a PUT, and small enough not to stall a server.
MAX_PAYLOAD_BYTES = 16 << 20
_FP8 = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2")
ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "uint8": 1, **dict.fromkeys(_FP8, 1)}


class UnknownLayoutError(K3Error):
    def __str__(self) -> str:
        problem = "The tiered cache does not know this host's cache layout"
        return f"{problem}: {self.args[0]}. Unset K3_CACHE_DIR."


@dataclass
class Array:
    """One array that a layer keeps for a page or a snapshot."""

    name: str
    dtype: Any  # torch's, or its name
    shape: tuple[int, ...]  # over all tensor-parallel ranks
    split_axis: int | None = None  # the axis of heads that ranks divide; None if each has a copy

    def __post_init__(self) -> None:
        self.dtype = str(self.dtype).removeprefix("torch.")
        if self.dtype not in ITEM_BYTES:
            raise UnknownLayoutError(f"its {self.name} array is in {self.dtype}")
        self.heads = 1 if self.split_axis is None else self.shape[self.split_axis]
        self.head_shape = tuple(n for axis, n in enumerate(self.shape) if axis != self.split_axis)
        self.head_bytes = math.prod(self.head_shape) * ITEM_BYTES[self.dtype]


@dataclass
class Draft:
    """A draft model's own cache. Its layers are numbered after the model's layers of its `kind`.

    A draft that attends to every token adds to each page. One with a sliding window adds its window
    to each snapshot.
    """

    kind: Kind
    layers: int
    arrays: Sequence[Array]


@dataclass
class Layout:
    """The whole model's cache. KDA layers keep the `snapshot` arrays, and the rest the `page`'s."""

    num_layers: int
    kda_layers: Collection[int]
    page: Sequence[Array]
    snapshot: Sequence[Array]
    draft: Draft | None = None

    def __post_init__(self) -> None:
        self.arrays = {Kind.PAGE: self.page, Kind.STATE: self.snapshot}
        self.heads = self.snapshot[0].heads
        unsplit = all(array.split_axis is None for array in self.page)
        if not unsplit or any(array.heads != self.heads for array in self.snapshot):
            raise UnknownLayoutError("ranks must copy a page, and split a snapshot's arrays alike")
        self.whole = self.regions_of(range(self.num_layers), 0, 1)
        # A page or snapshot is complete when each of its parts is covered. No record spans two.
        self.parts = {kind: [region] for kind, region in self.whole.items()}
        if draft := self.draft_region(range(self.num_layers), 0, 1):
            self.parts[draft.kind].append(draft)
        self._payload_bytes: dict[Region, int] = {}

    def regions_of(self, layers: range, rank: int, ranks: int) -> dict[Kind, Region]:
        """Return what a tensor-parallel rank holds of a pipeline stage's layers."""
        first = sum(layer < layers.start for layer in self.kda_layers)
        end = sum(layer < layers.stop for layer in self.kda_layers)
        heads = range(rank * self.heads // ranks, (rank + 1) * self.heads // ranks)
        return {
            Kind.PAGE: Region(Kind.PAGE, range(layers.start - first, layers.stop - end)),
            Kind.STATE: Region(Kind.STATE, range(first, end), heads),
        }

    def draft_region(self, layers: range, rank: int, ranks: int) -> Region | None:
        """Return a rank's part of the draft, which runs on the last pipeline stage.

        If it has fewer heads than there are ranks, neighbouring ranks hold copies of one head.
        """
        if not self.draft or layers.stop < self.num_layers:
            return None
        first, heads = self.whole[self.draft.kind].layers.stop, self.draft.arrays[0].heads
        start = rank * heads // ranks
        held = range(start, max(start + 1, (rank + 1) * heads // ranks))
        return Region(self.draft.kind, range(first, first + self.draft.layers), held)

    def has(self, region: Region) -> bool:
        """Return whether a record of this region could belong to the model."""
        parts = self.parts[region.kind]
        return region in parts or any(region.overlap(part) == region for part in parts)

    def arrays_in(self, region: Region) -> Sequence[Array]:
        """Return the arrays that each of a region's layers keeps."""
        past_model = region.layers.start >= self.whole[region.kind].layers.stop
        if self.draft and self.draft.kind == region.kind and past_model and region.cells:
            return self.draft.arrays
        return self.arrays[region.kind]

    def payload_bytes(self, region: Region) -> int:
        if (size := self._payload_bytes.get(region)) is None:
            size = region.cells * sum(array.head_bytes for array in self.arrays_in(region))
            self._payload_bytes[region] = size
        return size

    def split(self, region: Region) -> Iterator[Region]:
        """Cut a region into records of at most `MAX_PAYLOAD_BYTES`."""
        if not region.cells:
            return
        cells = max(1, MAX_PAYLOAD_BYTES // (self.payload_bytes(region) // region.cells))
        kind, layers, heads = region
        width = min(cells, len(heads))
        for i, j in product(range(0, len(layers), cells // width), range(0, len(heads), width)):
            yield Region(kind, layers[i : i + cells // width], heads[j : j + width])

    def key_facts(self) -> dict[str, Any]:
        """Describe the layout for the keys. Arrays other than K3's three are listed in full."""
        rows, state, history = self.page[0], self.snapshot[0], self.snapshot[-1]
        width, size, history_rows = rows.shape[-1], state.shape[-1], history.shape[0]
        facts = {
            "mla_layers": self.num_layers - len(self.kda_layers),
            "row_width": width,
            "page_dtype": rows.dtype,
            "kda_layers": len(self.kda_layers),
            "heads": self.heads,
            "head_size": size,
            "history_rows": history_rows,
            "history_dtype": history.dtype,
            "state_dtype": state.dtype,
        }
        if draft := self.draft:
            facts["draft"] = [draft.kind.name, draft.layers, list(map(astuple, draft.arrays))]
        usual = [
            [("rows", (PAGE_TOKENS, width))],
            [("state", (size, size)), ("history", (history_rows, 3, size))],
        ]
        stored = [[(a.name, a.head_shape) for a in arrays] for arrays in self.arrays.values()]
        described = [list(map(astuple, arrays)) for arrays in self.arrays.values()]
        return facts if stored == usual else facts | {"arrays": described}
