"""The formats in which a checkpoint may pack a weight. Each is a `Format`, in a module of its own.

`linear` and `run_experts` take a packed `Matrix`, and decode it as they multiply. Activations are
never quantised for that. A format's `decode` is the reference, `cpu.py` names its C++ decoder, and
`triton.py` holds its GPU one.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

# Every kernel decodes this many columns at a time.
COLUMN_UNIT = 32


class Part(NamedTuple):
    """One of the tensors in which a checkpoint stores a weight."""

    shape: tuple[int, ...]
    dtypes: tuple[torch.dtype, ...]  # the usual one first

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtypes[0].itemsize


class Matrix(NamedTuple):
    """A weight [N, K], whose rows may have any stride.

    With no format, `values` is bf16 or fp32 [N, K]. With one, it is uint8 [N, K / 2]: two codes to
    a byte, low nibble first. The format's module says what the other tensors hold.
    """

    values: Tensor
    scales: Tensor | None = None
    format: "Format | None" = None
    zeros: Tensor | None = None
    column_groups: Tensor | None = None
    divisor: Tensor | None = None

    @property
    def shape(self) -> tuple[int, int]:
        rows, width = self.values.shape
        return rows, 2 * width if self.format else width

    def tensors(self) -> Iterator[Tensor]:
        return (part for part in self if isinstance(part, Tensor))

    def map(self, change: Callable[[Tensor], Tensor]) -> "Matrix":
        return Matrix._make(change(part) if isinstance(part, Tensor) else part for part in self)

    def to(self, device: torch.device) -> "Matrix":
        return self.map(lambda part: part.to(device))

    def decode(self) -> Tensor:
        """Returns the weight as floats. Those of a packed one are fp32."""
        return self.format.decode(self) if self.format else self.values


@dataclass(frozen=True)
class Format(ABC):
    @property
    def column_unit(self) -> int:
        """A rank's columns must start and end at multiples of this."""
        return COLUMN_UNIT

    @abstractmethod
    def __str__(self) -> str: ...

    @abstractmethod
    def parts(self, rows: int, columns: int) -> dict[str, Part]:
        """Lists the tensors of a weight, by what their names add to `weight_`."""

    @abstractmethod
    def view(self, read: Callable[[str], Tensor], rows: range, columns: range) -> Matrix:
        """Returns some rows and columns of a weight, given a function that reads its parts.

        Raises ValueError if their values are such that a kernel could not use them.
        """

    @abstractmethod
    def decode(self, matrix: Matrix) -> Tensor: ...

    @cache  # noqa: B019, as formats are few and small
    def nbytes(self, rows: int, columns: int) -> int:
        return sum(part.nbytes for part in self.parts(rows, columns).values())


def cut(part: Tensor, rows: range, columns: range, columns_an_item: int) -> Tensor:
    """Returns the items of a part that cover these rows and columns of its weight."""
    start, stop = columns.start // columns_an_item, -(-columns.stop // columns_an_item)
    if part.shape == (len(rows), stop - start):  # K3 has half a million parts, and views cost
        return part
    return part[rows.start : rows.stop, start:stop]


def codes_of(values: Tensor) -> Tensor:
    """Splits bytes [N, K / 2] into codes [N, K]."""
    return torch.stack([values & 0xF, values >> 4], dim=-1).flatten(1)
