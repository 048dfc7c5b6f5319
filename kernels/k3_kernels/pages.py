"""Asks Linux which pages of a mapped file are in memory, and advises it on what to keep there.

Advice changes no value, so where the system refuses it, only speed is lost.
"""

import ctypes
import mmap
import os
import sys
from functools import cache
from pathlib import Path

from torch import Tensor

_MADV_COLD, _MADV_POPULATE_READ = 20, 22  # Python's mmap module lacks these
# Linux cuts a `MADV_WILLNEED` to the read-ahead or transfer size of the disk, which may be this.
_REQUEST_BYTES = 128 * 1024
_SAMPLES = 8


def mapped_file(tensor: Tensor) -> Path | None:
    """Returns the file that `tensor` is mapped from, if the mapping is read-only and shared."""
    try:
        lines = os.fsdecode(Path("/proc/self/maps").read_bytes()).split("\n")
    except OSError:
        return None
    for line in lines:
        if " r--s " in line:
            addresses, *_, name = line.split(maxsplit=5)
            start, end = (int(address, 16) for address in addresses.split("-"))
            if start <= tensor.data_ptr() < end:
                return Path(name)
    return None


def reveals_cache(file: Path) -> bool:
    """Says whether `is_cached` can be trusted for this file.

    Unless the user owns a file or may write it, `mincore` reports every page as in memory.
    """
    try:
        return os.access(file, os.W_OK) or os.geteuid() == file.stat().st_uid
    except OSError:
        return False


def is_cached(span: range) -> bool:
    """Says whether all of these addresses are in the page cache. See `reveals_cache`."""
    first, count = _pages(span)
    flags = ctypes.create_string_buffer(count)
    failed = _libc().mincore(first * mmap.PAGESIZE, count * mmap.PAGESIZE, flags)
    return not failed and 0 not in flags.raw


def seems_attached(span: range) -> bool:
    """Says whether these addresses are in this process's page table.

    That needs no rights to the file. It is slow, so only a few pages are sampled.
    """
    first, count = _pages(span)
    samples = (first + count * (2 * n + 1) // (2 * _SAMPLES) for n in range(_SAMPLES))
    try:
        with Path("/proc/self/pagemap").open("rb", buffering=0) as table:
            entries = (os.pread(table.fileno(), 8, 8 * page) for page in samples)
            return all(int.from_bytes(entry, sys.byteorder) >> 63 for entry in entries)
    except OSError:
        return False


def read_in(span: range) -> None:
    """Reads and maps the pages, and waits for them.

    Like a fault, this may read a little past either end. `MADV_WILLNEED` would not, but it makes
    small pages at four times the CPU time, so it serves only before Linux 5.14.
    """
    if not _advise(span, _MADV_POPULATE_READ):
        for start in span[::_REQUEST_BYTES]:
            _advise(range(start, min(start + _REQUEST_BYTES, span.stop)), mmap.MADV_WILLNEED)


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
    libc.mincore.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p]
    return libc
