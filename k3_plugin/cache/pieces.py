"""How a page or a snapshot is cut into records, whatever the parallel layout."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

PAGE_TOKENS = 64
# Far below Valkey's 512 MB a value and S3's 5 GB a PUT, and small enough not to stall a server.
MAX_PAYLOAD_BYTES = 16 << 20
ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}

_NAME = re.compile(r"(page|state)\.(\d{1,4})-(\d{1,4})\.(\d{1,4})-(\d{1,4})", re.ASCII)


class Kind(IntEnum):
    PAGE = 1  # 64 tokens of MLA rows
    STATE = 2  # the KDA state and convolution history after a page


class Piece(NamedTuple):
    """A rectangle of layers, counted among their own kind, and heads. A page has one head."""

    kind: Kind
    layers: range
    heads: range = range(1)

    @property
    def name(self) -> str:
        layers, heads = self.layers, self.heads
        return f"{self.kind.name.lower()}.{layers.start}-{layers.stop}.{heads.start}-{heads.stop}"

    @classmethod
    def named(cls, name: str) -> "Piece | None":
        if not (match := _NAME.fullmatch(name)):
            return None
        edges = [int(edge) for edge in match.groups()[1:]]
        return cls(Kind[match[1].upper()], range(*edges[:2]), range(*edges[2:]))

    @property
    def cells(self) -> int:
        return len(self.layers) * len(self.heads)

    def overlap(self, other: "Piece") -> "Piece":
        def common(a: range, b: range) -> range:
            return range(max(a.start, b.start), min(a.stop, b.stop))

        layers = common(self.layers, other.layers) if self.kind == other.kind else range(0)
        return Piece(self.kind, layers, common(self.heads, other.heads))


def within(part: range, whole: range) -> slice:
    return slice(part.start - whole.start, part.stop - whole.start)


class Coverage:
    """Which cells of a wanted rectangle are still missing."""

    def __init__(self, wanted: Piece) -> None:
        self._wanted = wanted
        self._missing = np.ones((len(wanted.layers), len(wanted.heads)), dtype=bool)

    @property
    def complete(self) -> bool:
        return not self._missing.any()

    def needs(self, piece: Piece) -> bool:
        return bool(self._cells(piece).any())

    def add(self, piece: Piece) -> None:
        self._cells(piece)[...] = False

    def _cells(self, piece: Piece) -> np.ndarray:
        part, wanted = piece.overlap(self._wanted), self._wanted
        if not part.cells:
            return self._missing[:0]
        return self._missing[within(part.layers, wanted.layers), within(part.heads, wanted.heads)]


def covers(pieces: Iterable[Piece], wanted: Piece) -> bool:
    coverage = Coverage(wanted)
    for piece in pieces:
        coverage.add(piece)
    return coverage.complete


@dataclass(frozen=True)
class Layout:
    """The whole model's cache, as no host in particular holds it."""

    mla_layers: int
    row_width: int
    page_dtype: str
    kda_layers: int
    heads: int
    head_size: int
    history_rows: int
    history_dtype: str
    state_dtype: str

    def whole(self, kind: Kind) -> Piece:
        if kind == Kind.PAGE:
            return Piece(kind, range(self.mla_layers))
        return Piece(kind, range(self.kda_layers), range(self.heads))

    def arrays(self, piece: Piece) -> list[tuple[tuple[int, ...], str]]:
        """The shape and dtype of each array of a record's payload, in order."""
        layers, heads, size = len(piece.layers), len(piece.heads), self.head_size
        if piece.kind == Kind.PAGE:
            return [((layers, heads, PAGE_TOKENS, self.row_width), self.page_dtype)]
        return [
            ((layers, heads, size, size), self.state_dtype),
            ((layers, heads, self.history_rows, 3, size), self.history_dtype),
        ]

    def payload_bytes(self, piece: Piece) -> int:
        return sum(math.prod(shape) * ITEM_BYTES[dtype] for shape, dtype in self.arrays(piece))

    def split(self, piece: Piece) -> Iterator[Piece]:
        """Into records of at most `MAX_PAYLOAD_BYTES`."""
        if not piece.cells:
            return
        cells = max(1, MAX_PAYLOAD_BYTES // (self.payload_bytes(piece) // piece.cells))
        heads = min(cells, len(piece.heads))
        layers = cells // heads
        for layer in range(0, len(piece.layers), layers):
            for head in range(0, len(piece.heads), heads):
                yield Piece(
                    piece.kind,
                    piece.layers[layer : layer + layers],
                    piece.heads[head : head + heads],
                )
