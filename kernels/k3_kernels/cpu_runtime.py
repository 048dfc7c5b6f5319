"""Loads the C++ kernels, picks their instruction set, and passes tensors to them."""

import ctypes
import os
import struct
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cache
from itertools import count, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import k3_kernels
from k3_kernels.kernel_set import KernelsUnavailableError
from k3_kernels.sequences import Sequences

ISA_VARIABLE = "K3_CPU_ISA"
ISA_NAMES = ("avx512bf16", "avx512", "avx2", "portable")
FLOATS = (torch.bfloat16, torch.float32)

# These follow `Dtype` and `Tensor` in tensor.h, and `Call` and `Status` in api.cpp.
DTYPE_CODES = {
    torch.float32: 0,
    torch.bfloat16: 1,
    torch.uint8: 2,
    torch.int32: 3,
    torch.int64: 4,
    torch.int8: 5,
    torch.float8_e4m3fn: 6,
    torch.float16: 7,
    torch.uint16: 8,
}
_TENSOR = struct.Struct("Pq4q4q")
_OP_ARGUMENTS = (ctypes.c_void_p, ctypes.c_int, ctypes.c_char_p, ctypes.c_int64)
_CALL = struct.Struct("PPq")
_ERRORS = {1: ValueError, 2: MemoryError, 3: KernelsUnavailableError, 4: RuntimeError}

_LIBRARY_NAME = "libk3_cpu.so"


class Launch(NamedTuple):
    op: str
    packed: bytes  # its arguments


# While a recording is made, this is told of each launch.
launch_observer: ContextVar[Callable[[Launch], None] | None] = ContextVar(
    "launch_observer", default=None
)


def describe(device: torch.device) -> str:
    if device.type != "cpu":
        raise KernelsUnavailableError(
            f"The CPU kernels cannot run on {device}. Use the triton or reference kernels there."
        )
    isa = _chosen_name()
    if not _library().k3_has_openmp():
        return f"{isa}, 1 thread as it was built without OpenMP"
    threads = torch.get_num_threads()
    return f"{isa}, {threads} thread{'s' * (threads > 1)}"


def supported_isas() -> list[str]:
    """Lists the instruction sets that this CPU can run, fastest first."""
    return list(_instruction_sets())


def invariant_isa() -> str:
    """Names the instruction set of the deterministic mode, which avoids bf16 instructions."""
    return _chosen_name().removesuffix("bf16")


def prefers_onednn() -> bool:
    """Says whether large bf16 products should go to torch's oneDNN.

    They do if the CPU has bf16 instructions that we do not use, unless `K3_CPU_ISA` names a set.
    """
    unused = _setting() == "auto" and _has_bf16_products() and _chosen_name() != "avx512bf16"
    return unused and bool(torch.backends.mkldnn.enabled)


def require(
    name: str,
    tensor: Tensor,
    shape: Sequence[int | None],
    dtypes: Sequence[torch.dtype],
    dense: int = 1,
) -> None:
    """Raises ValueError unless a tensor has the device, dtype, shape and strides a kernel needs.

    None in `shape` stands for any size. The last `dense` axes must be contiguous.
    """
    if not tensor.is_cpu:
        raise ValueError(f"{name} is on {tensor.device}, but must be on the CPU")
    if tensor.dtype not in dtypes:
        raise ValueError(f"{name} is {tensor.dtype}, but must be {' or '.join(map(str, dtypes))}")
    sizes = tensor.shape
    if sizes != shape and (
        len(sizes) != len(shape)
        or any(wanted not in (None, size) for wanted, size in zip(shape, sizes, strict=True))
    ):
        expected = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} has shape {list(sizes)}, but must have [{expected}]")
    if not tensor.is_contiguous():
        step = 1
        for axis in range(-1, -1 - dense, -1):
            if sizes[axis] > 1 and tensor.stride(axis) != step:
                raise ValueError(
                    f"{name} has strides {tensor.stride()}, but its last {dense} must be dense"
                )
            step *= sizes[axis]


def require_sequences(sequences: Sequences) -> int:
    """Checks the shapes, and returns the number of sequences. The library checks the values."""
    require("lengths", sequences.lengths, [None], [torch.int32], dense=0)
    rows = len(sequences.lengths)
    require("query_start", sequences.query_start, [rows + 1], [torch.int32], dense=0)
    return rows


def launch(op: str, *arguments: Tensor | int | float | None) -> None:
    """Runs a C++ op. The arguments follow its struct in kernels.h, with a float for a `double`."""
    packed = b"".join(map(_pack, arguments))
    if status := _entry(op)(_chosen(), torch.get_num_threads(), packed, len(packed)):
        raise _error(op, status)
    if observer := launch_observer.get():
        observer(Launch(op, packed))


class Launches:
    """Earlier launches, to be run again by one call into C++."""

    def __init__(self, launches: Sequence[Launch]) -> None:
        self._launches = launches  # C++ reads their bytes where they lie
        self._calls = b"".join(
            _CALL.pack(_address(_entry(op)), _address(packed), len(packed))
            for op, packed in launches
        )

    def play(self) -> None:
        calls, count, done = self._calls, len(self._launches), ctypes.c_int64()
        if status := _library().k3_play(_chosen(), torch.get_num_threads(), calls, count, done):
            raise _error(self._launches[done.value].op, status)


def take_task_counts() -> list[int]:
    """Counts the tasks of each round of work that this thread's ops ran since it last asked."""
    counts = (ctypes.c_int64 * 16)()
    return counts[: _library().k3_take_task_counts(counts, ctypes.c_int64(len(counts)))]


def _error(op: str, status: int) -> Exception:
    return _ERRORS[status](f"{op}: {_library().k3_last_error().decode()}")


def _address(target: Any) -> int | None:
    return ctypes.cast(target, ctypes.c_void_p).value


@cache
def _entry(op: str) -> Callable[[int, int, bytes, int], int]:
    entry = getattr(_library(), f"k3_{op}")
    entry.argtypes = _OP_ARGUMENTS
    return entry


def _pack(argument: Tensor | int | float | None) -> bytes:
    if argument is None:
        return bytes(_TENSOR.size)
    if not isinstance(argument, Tensor):
        return struct.pack("d" if isinstance(argument, float) else "q", argument)
    item, unused = argument.element_size(), (0,) * (4 - argument.dim())
    strides = [stride * item for stride in argument.stride()]
    code = DTYPE_CODES[argument.dtype]
    return _TENSOR.pack(argument.data_ptr(), code, *argument.shape, *unused, *strides, *unused)


def exported(name: str, result: type | None, *parameters: type) -> Callable[..., Any]:
    """Returns a function of the library that is not an op, and so is never part of a step."""
    prototype = ctypes.CFUNCTYPE(result, *parameters)
    return prototype((f"k3_{name}", _library()))


def _setting() -> str:
    return os.environ.get(ISA_VARIABLE, "").strip().lower() or "auto"


def _chosen() -> int:
    setting, available = _setting(), _instruction_sets()
    if setting == "auto":
        return next(iter(available.values()))
    if setting not in ISA_NAMES:
        raise ValueError(f"{ISA_VARIABLE} is {setting!r}. Set it to auto, {', '.join(ISA_NAMES)}.")
    if setting not in available:
        raise ValueError(
            f"{ISA_VARIABLE} is {setting!r}, which this CPU cannot run. "
            f"Set it to auto, {', '.join(available)}."
        )
    return available[setting]


def _chosen_name() -> str:
    name: bytes = _library().k3_name(_chosen())
    return name.decode()


@cache
def _instruction_sets() -> dict[str, int]:
    handles = takewhile(bool, map(_library().k3_instruction_set, count()))
    return {_library().k3_name(handle).decode(): handle for handle in handles}


@cache
def _has_bf16_products() -> bool:
    return _library().k3_has_bf16_products() and torch.backends.mkldnn.is_available()


@cache
def _library() -> ctypes.CDLL:
    # An editable install keeps the library in a second folder of the package.
    candidates = (Path(folder, _LIBRARY_NAME) for folder in k3_kernels.__path__)
    path = next(filter(Path.exists, candidates), None)
    if path is None:
        raise KernelsUnavailableError(
            "The CPU kernels were not built, as k3-plugin was installed with no C++ compiler. "
            "Install g++, then reinstall k3-plugin without the installer's cache."
        )
    try:
        # torch has loaded its libgomp by now, so the library binds to that and shares its threads.
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise KernelsUnavailableError(
            f"The CPU kernels do not load ({error}). Reinstall k3-plugin on this machine."
        ) from error

    library.k3_instruction_set.restype = ctypes.c_void_p
    done = ctypes.POINTER(ctypes.c_int64)
    library.k3_play.argtypes = [*_OP_ARGUMENTS, done]
    library.k3_name.argtypes = [ctypes.c_void_p]
    library.k3_name.restype = library.k3_last_error.restype = ctypes.c_char_p
    library.k3_has_openmp.restype = library.k3_has_bf16_products.restype = ctypes.c_bool
    return library
