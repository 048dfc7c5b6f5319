"""A group of processes that exchange tensors through shared memory. It needs Linux.

The memory is a file with no name, so it takes no room in /dev/shm and ends with its last user. The
first rank makes it, and the others open it through that rank's folder in /proc.
"""

import ctypes
import fcntl
import mmap
import os
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from k3_kernels.cpu_runtime import FLOATS, launch, require
from k3_kernels.library import library_op

_PAGE_BYTES = 4096  # follows meeting.cpp
# Larger tensors pass in pieces of this size, which stay in the CPU's caches.
BOX_BYTES = 2**20
# A sleeping rank takes some tens of microseconds to wake, which is little after a wait this long.
SPIN_SECONDS = 0.001
# As long as gloo waits. It matters only for a rank that hangs, as one that dies is seen at once.
PATIENCE_SECONDS = 1800.0

_MFD_CLOEXEC = 1


class Address(NamedTuple):
    """Says where another process finds a group's memory."""

    system: str
    pid: int
    file: int


def create_memory(ranks: int, box_bytes: int = BOX_BYTES) -> Address:
    """Makes a group's memory. Its file belongs to the `SharedGroup` of rank 0 from then on."""
    system = _system()
    libc = ctypes.CDLL(None, use_errno=True)  # not every build of Python has `os.memfd_create`
    if (file := libc.memfd_create(b"k3-ranks", _MFD_CLOEXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), "memfd_create")
    os.fchmod(file, 0o600)
    os.ftruncate(file, ranks * (_PAGE_BYTES + 2 * box_bytes))
    return Address(system, os.getpid(), file)


class SharedGroup:
    """One rank's end of a group. All ranks must have theirs before any of them exchanges a tensor.

    They must then make the same calls in the same order. A call raises RuntimeError, and does not
    hang, if a rank has died, has left, or makes another call.
    """

    def __init__(
        self,
        address: Address,
        rank: int,
        ranks: int,
        spin_seconds: float = SPIN_SECONDS,
        patience_seconds: float = PATIENCE_SECONDS,
    ) -> None:
        if address.system != _system():
            raise OSError("the ranks are on different machines, or in different containers")
        self.rank, self.ranks = rank, ranks
        path = f"/proc/{address.pid}/fd/{address.file}"
        file = os.open(path, os.O_RDWR) if rank else address.file
        # The others take this lock as a sign of life. Closing any copy of `file` would drop it.
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, rank)
        self._memory = torch.frombuffer(mmap.mmap(file, 0), dtype=torch.uint8).view(ranks, -1)
        self._settings = (file, rank, spin_seconds, patience_seconds)

    def all_reduce(self, x: Tensor) -> Tensor:
        require("x", x, [None, None], FLOATS)
        out = x.new_empty(x.shape)
        _all_reduce(out, x, self._memory, *self._settings)
        return out

    def gather_columns(self, x: Tensor, columns: int | None = None) -> Tensor:
        """Where `columns` in all do not divide among the ranks, the last ones give fewer."""
        columns = x.shape[-1] * self.ranks if columns is None else columns
        most = -(-columns // self.ranks)
        require("x", x, [None, len(range(columns)[self.rank * most :][:most])], FLOATS)
        out = x.new_empty(len(x), columns)
        _gather_columns(out, x, self._memory, *self._settings)
        return out

    def leave(self) -> None:
        """Makes the others stop waiting for this rank, which has failed but lives on."""
        self._memory.numpy()[self.rank, 0] = 1


def _system() -> str:
    """Names this boot of this machine, and the namespace in which its process ids hold."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot} {Path('/proc/self/ns/pid').readlink()}"


@library_op("cpu_all_reduce", mutates=("out", "memory"))
def _all_reduce(
    out: Tensor, x: Tensor, memory: Tensor, file: int, rank: int, spin: float, patience: float
) -> None:
    launch("all_reduce", out, x, memory, file, rank, spin, patience)


@library_op("cpu_gather_columns", mutates=("out", "memory"))
def _gather_columns(
    out: Tensor, x: Tensor, memory: Tensor, file: int, rank: int, spin: float, patience: float
) -> None:
    launch("gather_columns", out, x, memory, file, rank, spin, patience)
