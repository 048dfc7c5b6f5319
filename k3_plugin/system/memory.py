"""Allocates memory that the system commits only when it is first written."""

import math
import mmap
from collections.abc import Sequence

import torch


def untouched_zeros(shape: Sequence[int], dtype: torch.dtype = torch.uint8) -> torch.Tensor:
    """Returns zeros that take no RAM until they are written."""
    size = math.prod(shape) * dtype.itemsize
    pages = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(pages, dtype=torch.uint8)[:size].view(dtype).view(shape)
