"""Finds, under Triton's interpreter, the faults of memory access that only a GPU would show.

The interpreter runs one program after another, and all of a program's threads in step. So each
load and store of a launch is recorded, and the launch fails if:

- one program writes a byte that another reads or writes;
- a program writes a byte that it also reads or writes elsewhere, with no barrier in between, since
  different threads may hold that byte in the two places;
- a byte lies outside the tensors that the launch was given.
"""

from collections import defaultdict
from functools import cache
from typing import NamedTuple

import numpy as np
import torch

_ADDRESS_BITS = np.uint64(47)


class AccessError(AssertionError):
    pass


class Access(NamedTuple):
    """One load or store."""

    addresses: np.ndarray
    width: int  # bytes at each address
    tensors: str  # the arguments whose memory it is in
    writes: bool
    program: tuple[int, int, int]
    phase: int  # changes with the program, and at each barrier

    def runs(self):
        """Returns the starts and the ends of its runs of adjacent bytes."""
        ends = self.addresses + np.uint64(self.width)
        is_edge = np.ones(len(ends) + 1, bool)
        is_edge[1:-1] = self.addresses[1:] != ends[:-1]
        return self.addresses[is_edge[:-1]], ends[is_edge[1:]]


class LaunchLog:
    def __init__(self, kernel, arguments):
        self.kernel, self.accesses, self.phase = kernel, [], 0
        self.names = defaultdict(list)  # by the extent of their memory
        for name, argument in arguments.items():
            for tensor in _tensors(argument):
                memory = tensor.untyped_storage()
                self.names[memory.data_ptr(), memory.data_ptr() + memory.nbytes()].append(name)

    def add(self, pointers, mask, writes, program):
        addresses = pointers.data[mask.data.astype(bool, copy=False)]
        if addresses.size == 0:
            return
        width = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
        lowest, highest = int(addresses.min()), int(addresses.max()) + width
        for (start, end), names in self.names.items():
            if start <= lowest and highest <= end:
                access = Access(addresses, width, " or ".join(names), writes, program, self.phase)
                self.accesses.append(access)
                return
        # This is raised before the interpreter touches that memory.
        verb = "writes" if writes else "reads"
        raise AccessError(f"In {self.kernel}, program {program} {verb} outside its tensors")

    def check(self):
        written = {access.tensors for access in self.accesses if access.writes}
        if not (accesses := [access for access in self.accesses if access.tensors in written]):
            return
        starts, ends = zip(*map(Access.runs, accesses), strict=True)
        origin = np.repeat(np.arange(len(accesses)), list(map(len, starts)))
        starts, ends = np.concatenate(starts), np.concatenate(ends)
        *_, writes, programs, phases = zip(*accesses, strict=True)
        writes = np.array(writes)[origin]

        owners = np.ravel_multi_index(np.transpose(programs), np.max(programs, 0) + 1)[origin]
        if (run := _first_clash(starts, ends, writes, owners)) is not None:
            self._fail(accesses[origin[run]], "another program writes")
        # With an address space for each phase, only the accesses of one phase can meet.
        spaces = np.array(phases, np.uint64)[origin] << _ADDRESS_BITS
        if (run := _first_clash(starts + spaces, ends + spaces, writes, origin)) is not None:
            self._fail(accesses[origin[run]], "it also writes, with no barrier in between")

    def _fail(self, access, clash):
        raise AccessError(
            f"In {self.kernel}, program {access.program} {'writes' if access.writes else 'reads'} "
            f"a part of {access.tensors} that {clash}"
        )


def _tensors(argument):
    if isinstance(argument, tuple):
        return [tensor for part in argument for tensor in _tensors(part)]
    return [argument] if isinstance(argument, torch.Tensor) else []


def _first_clash(starts, ends, writes, owners):
    """Returns the index of a run that overlaps a written run of another owner, if there is one."""
    written = np.flatnonzero(writes)
    written = written[np.argsort(starts[written], kind="stable")]
    reach, writers = np.maximum.accumulate(ends[written]), owners[written]
    changes = np.append(False, writers[1:] != writers[:-1])
    overlaps = np.append(False, starts[written][1:] < reach[:-1])
    if (clashes := written[changes & overlaps]).size:
        return clashes[0]

    # Now written runs that overlap have one owner. Each read meets those from `first` to `last`.
    read = np.flatnonzero(~writes)
    first = np.searchsorted(reach, starts[read], side="right")
    last = np.searchsorted(starts[written], ends[read]) - 1
    read, first, last = (x[first <= last] for x in (read, first, last))
    turns = np.cumsum(changes)
    clashes = read[(writers[first] != owners[read]) | (turns[first] != turns[last])]
    return clashes[0] if clashes.size else None


@cache
def check_every_launch():
    """Checks each launch of our own kernels from now on."""
    from triton.runtime import interpreter

    builder, launch = interpreter.interpreter_builder, interpreter.GridExecutor.__call__
    log = None

    def before(method, note):
        original = getattr(builder, method)

        def noting(*args):
            if log:
                note(*args)
            return original(*args)

        setattr(builder, method, noting)

    def next_phase(*_):
        log.phase += 1

    def checked_launch(self, *args, **kwargs):
        nonlocal log
        if not self.fn.__module__.startswith(("k3_kernels.", "tests.")):
            return launch(self, *args, **kwargs)
        log = LaunchLog(self.fn.__name__, dict(zip(self.arg_names, args, strict=False)) | kwargs)
        try:
            launch(self, *args, **kwargs)
            log.check()
        finally:
            log = None

    before("create_masked_load", lambda at, mask, *_: log.add(at, mask, False, builder.grid_idx))
    before("create_masked_store", lambda at, _, mask, *a: log.add(at, mask, True, builder.grid_idx))
    before("create_barrier", next_phase)
    before("set_grid_idx", next_phase)
    interpreter.GridExecutor.__call__ = checked_launch
