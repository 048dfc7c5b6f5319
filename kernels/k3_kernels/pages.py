"""Asks Linux which files are mapped, and advises it on which of their pages to keep in memory.

Advice changes no value, so where the system refuses it, only speed is lost.
"""

import ctypes
import mmap
import os
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

_MADV_COLD = 20  # Python's mmap module lacks it


class Mapping(NamedTuple):
    span: range
    file: Path
    drive: int  # the device number of its file system


def mapped_files() -> list[Mapping]:
    """Lists this process's mappings that are read-only and shared."""
    try:
        lines = os.fsdecode(Path("/proc/self/maps").read_bytes()).split("\n")
    except OSError:
        return []
    mappings = []
    for line in lines:
        if " r--s " in line:
            addresses, _, _, device, *_, name = line.split(maxsplit=5)
            span = range(*(int(address, 16) for address in addresses.split("-")))
            drive = os.makedev(*(int(number, 16) for number in device.split(":")))
            mappings.append(Mapping(span, Path(name), drive))
    return mappings


def mapped_file(tensor: Tensor) -> Path | None:
    """Returns the file that `tensor` is mapped from, if the mapping is read-only and shared."""
    return next((m.file for m in mapped_files() if tensor.data_ptr() in m.span), None)


def reveals_cache(file: Path) -> bool:
    """Says whether `mincore` can be trusted for this file.

    Unless the user owns a file or may write it, it reports every page as in memory.
    """
    try:
        return os.access(file, os.W_OK) or os.geteuid() == file.stat().st_uid
    except OSError:
        return False


def evict_first(span: range) -> None:
    """Asks Linux to evict these pages before others, unless they are used again."""
    _advise(span, _MADV_COLD)


def release(tensor: Tensor) -> None:
    """Frees the memory of a tensor, if it is mapped from a file. The tensor stays valid."""
    if mapped_file(tensor):
        evict_first(span := _span(tensor))
        _advise(span, mmap.MADV_DONTNEED)


def prefer_huge_pages(tensor: Tensor) -> None:
    """Asks Linux to back a tensor with huge pages. Call it before the first read or write."""
    if sys.platform == "linux":
        _advise(_span(tensor), mmap.MADV_HUGEPAGE)


def _span(tensor: Tensor) -> range:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    size = (last + 1) * tensor.element_size() if tensor.numel() else 0
    return range(tensor.data_ptr(), tensor.data_ptr() + size)


def _pages(span: range) -> tuple[int, int]:
    first = span.start // mmap.PAGESIZE
    return first, -(-span.stop // mmap.PAGESIZE) - first if span else 0


def _advise(span: range, advice: int) -> bool:
    first, count = _pages(span)
    return _libc().madvise(first * mmap.PAGESIZE, count * mmap.PAGESIZE, advice) == 0


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None)
    libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return libc
