"""Allocates memory that the system commits only when it is first written."""

import mmap

import torch


def untouched_zeros(size: int) -> torch.Tensor:
    """Returns `size` zero bytes, which take no RAM until they are written."""
    return torch.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), dtype=torch.uint8)
