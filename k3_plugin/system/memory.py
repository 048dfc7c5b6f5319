"""Memory that is committed only when it is used."""

import mmap

import torch


def untouched_zeros(size: int) -> torch.Tensor:
    """Bytes that take no memory until they are written."""
    return torch.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), dtype=torch.uint8)
