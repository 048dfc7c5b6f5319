"""Keeps OpenMP usable in a host that forks its workers."""

import ctypes
import os
from functools import cache

import torch

_OMP_PAUSE_SOFT = 1


@cache
def make_fork_safe() -> bool:
    """Lets a forked child use OpenMP. Returns whether it could be arranged.

    A child inherits the record of its parent's thread pool but not the threads, and would wait
    for them for ever. Releasing the pool first makes each side start a new one.
    """
    try:
        release = ctypes.CDLL(torch._C.__file__).omp_pause_resource_all
    except (OSError, AttributeError):
        return False
    os.register_at_fork(before=lambda: release(_OMP_PAUSE_SOFT))
    return True
