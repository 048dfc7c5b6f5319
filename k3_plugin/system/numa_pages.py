"""Finds out which NUMA node holds each page of some memory, and moves the pages that are far."""

import ctypes
import mmap
import platform
from functools import cache

import numpy as np
from numpy.typing import NDArray

from k3_plugin.system.numa import Home

_MOVE_PAGES = {"x86_64": 279, "aarch64": 239}  # glibc has no function for this system call
_HUGE_PAGE_BYTES = 2**21
_UNKNOWN = -(2**31)


def can_move_pages() -> bool:
    """Containers forbid it, unless they are given the capability SYS_NICE."""
    return _move_pages(np.empty(0, np.uintp)) is not None


def is_cached(address: int) -> bool:
    """Says whether a mapped file's page is in memory, if the user owns the file or may write it."""
    flag = ctypes.c_ubyte()
    page = ctypes.c_void_p(address - address % mmap.PAGESIZE)
    return not _libc().mincore(page, ctypes.c_size_t(1), ctypes.byref(flag)) and flag.value & 1 == 1


def far_pages(span: range, home: Home) -> NDArray[np.uintp]:
    """Lists the pages that are not known to be at `home`. Linux tells only of those in use."""
    first = span.start - span.start % mmap.PAGESIZE
    pages = np.arange(first, span.stop, mmap.PAGESIZE, dtype=np.uintp)
    nodes = _move_pages(pages)
    return pages if nodes is None else pages[~np.isin(nodes, [node.id for node in home])]


def move_home(span: range, home: Home) -> int:
    """Moves the far pages, and counts the bytes that stay far: those that another process maps."""
    if len(far := far_pages(span, home)):
        ids = np.array([node.id for node in home], np.intc)
        _move_pages(far, ids[far // _HUGE_PAGE_BYTES % len(ids)])
        far = far_pages(span, home)
    return min(len(far) * mmap.PAGESIZE, len(span))


def _move_pages(
    pages: NDArray[np.uintp], targets: NDArray[np.intc] | None = None
) -> NDArray[np.intc] | None:
    """Returns each page's node, or None if the system refuses. With no targets, it only asks."""
    if (number := _MOVE_PAGES.get(platform.machine())) is None:
        return None
    nodes = np.full(len(pages), _UNKNOWN, np.intc)
    to = 0 if targets is None else targets.ctypes.data
    arguments = (number, 0, len(pages), pages.ctypes.data, to, nodes.ctypes.data, 0)
    return nodes if _libc().syscall(*map(ctypes.c_long, arguments)) >= 0 else None


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
