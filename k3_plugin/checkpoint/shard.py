"""One safetensors file, mapped read-only.

The safetensors library maps files copy-on-write, which counts as private memory and fails for a
shard that is larger than RAM.
"""

import json
import math
import mmap
import warnings
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from k3_plugin.errors import K3Error

DTYPES = {
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_LFS_POINTER = b"version https://git-lfs"


class Entry(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    start: int  # from the start of the file
    end: int


class Shard:
    """Maps one file's tensors. Opening it reads and checks only the header."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._wholes: dict[torch.dtype, Tensor] = {}
        header, data_start, size = self._read_header()
        self.entries = {
            name: self._entry(name, fields, data_start)
            for name, fields in header.items()
            if name != "__metadata__"
        }
        self._check_extent(data_start, size)

    def tensor(self, name: str) -> Tensor:
        """Returns a view of the file. Writing to it would crash the process."""
        entry = self.entries[name]
        flat = self._buffer(DTYPES[entry.dtype], math.prod(entry.shape), entry.start)
        return flat.view(entry.shape)

    def part(self, name: str) -> Tensor:
        """Like `tensor`, for a packed weight's vectors and matrices.

        Experts are half a million of those, and a view is much cheaper than a new buffer.
        """
        entry = self.entries[name]
        dtype, shape = DTYPES[entry.dtype], entry.shape or (1,)
        start, misaligned = divmod(entry.start, dtype.itemsize)
        if misaligned:
            return self.tensor(name).view(shape)
        if (whole := self._wholes.get(dtype)) is None:
            count = len(self._mapping) // dtype.itemsize
            whole = self._wholes[dtype] = self._buffer(dtype, count, 0)
        return whole.as_strided(shape, (*shape[1:], 1), start)

    def _buffer(self, dtype: torch.dtype, count: int, offset: int) -> Tensor:
        with warnings.catch_warnings(action="ignore"):  # torch warns of any read-only buffer
            return torch.frombuffer(self._mapping, dtype=dtype, count=count, offset=offset)

    @cached_property
    def _mapping(self) -> mmap.mmap:
        with self.path.open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def _refuse(self, problem: str, remedy: str = "Download it again.") -> NoReturn:
        raise K3Error(f"{self.path} {problem}. {remedy}") from None

    def _read_header(self) -> tuple[dict[str, Any], int, int]:
        try:
            with self.path.open("rb") as file:
                size = self.path.stat().st_size
                opening = file.read(len(_LFS_POINTER))
                if opening == _LFS_POINTER:
                    self._refuse(
                        "is a Git LFS pointer, not weights", "Run `git lfs pull` in its folder."
                    )
                length = int.from_bytes(opening[:8], "little")
                if length > _MAX_HEADER_BYTES:
                    self._refuse("is not a safetensors file")
                if size < 8 + length:
                    self._refuse(f"is cut off: it ends inside its header, after {size:,} bytes")
                file.seek(8)
                header = json.loads(file.read(length))
        except FileNotFoundError:
            self._refuse(
                "is a link to a file that is missing" if self.path.is_symlink() else "is missing"
            )
        except OSError as error:
            self._refuse(f"cannot be read: {error.strerror}", "Check the file and its permissions.")
        except (ValueError, RecursionError):
            header = None
        if not isinstance(header, dict):
            self._refuse("has a damaged header")
        return header, 8 + length, size

    def _entry(self, name: str, fields: Any, data_start: int) -> Entry:
        try:
            dtype, shape = fields["dtype"], tuple(fields["shape"])
            start, end = fields["data_offsets"]
            sound = all(type(number) is int and number >= 0 for number in (*shape, start, end))
            if sound and dtype in DTYPES:
                sound = end - start == math.prod(shape) * DTYPES[dtype].itemsize
        except (KeyError, TypeError, ValueError):
            sound = False
        if not sound:
            self._refuse(f"has a damaged header entry for tensor {name}")
        return Entry(dtype, shape, data_start + start, data_start + end)

    def _check_extent(self, data_start: int, size: int) -> None:
        end = data_start
        for name, entry in sorted(self.entries.items(), key=lambda item: item[1][2:]):
            if entry.start < end:
                self._refuse(f"has a damaged header: tensor {name} overlaps another")
            end = entry.end
        if size < end:
            self._refuse(f"is cut off: it has {size:,} of its {end:,} bytes")
