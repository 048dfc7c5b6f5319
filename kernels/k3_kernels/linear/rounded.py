"""What the two roundings of a weight, int8.py and int4.py, have in common.

A rounded weight is a tuple of arrays that each have one row for each of its rows, and then its
number of columns.
"""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from k3_kernels.linear import int4, int8

GROUP_SIZE = 32

Width = Literal["int8", "int4"]
Rounded = int8.Int8Weight | int4.Int4Weight


class Array(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Rounding(NamedTuple):
    weight: Callable[..., Rounded]
    quantize: Callable[[Tensor], Rounded]
    decode: Callable[[Any], Tensor]
    # Each array's dtype, and its items for each group of columns, or 0 for one in all.
    layout: dict[str, tuple[torch.dtype, int]]

    def arrays(self, rows: int, columns: int) -> dict[str, Array]:
        groups = -(-columns // GROUP_SIZE)
        return {
            name: Array((rows, items * groups) if items else (rows,), dtype)
            for name, (dtype, items) in self.layout.items()
        }


ROUNDINGS: dict[Width, Rounding] = {
    "int8": Rounding(
        int8.Int8Weight,
        int8.quantize,
        int8.decode,
        {"values": (torch.int8, 32), "scales": (torch.bfloat16, 1)},
    ),
    "int4": Rounding(
        int4.Int4Weight,
        int4.quantize,
        int4.decode,
        {"values": (torch.uint8, 16), "grids": (torch.uint16, 1), "scales": (torch.float32, 0)},
    ),
}


def width_of(weight: Rounded) -> Width:
    return "int8" if isinstance(weight, int8.Int8Weight) else "int4"


def decode(weight: Rounded) -> Tensor:
    return ROUNDINGS[width_of(weight)].decode(weight)


def cut(weight: Rounded, rows: range, columns: range | None = None) -> Rounded:
    """Returns a view of some rows and columns. The columns must start with a group."""
    columns = range(weight.columns) if columns is None else columns
    first, end = columns.start // GROUP_SIZE, -(-columns.stop // GROUP_SIZE)
    rounding, arrays = ROUNDINGS[width_of(weight)], []
    for name, (_, items) in rounding.layout.items():
        array = getattr(weight, name)[rows.start : rows.stop]
        arrays.append(array[:, items * first : items * end] if items else array)
    return rounding.weight(*arrays, len(columns))
