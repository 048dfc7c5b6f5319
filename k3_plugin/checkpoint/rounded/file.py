"""Writes and maps one file of rounded weights. docs/rounding.md specifies the format."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from blake3 import blake3
from torch import Tensor

from k3_kernels.cpu_options import quantize
from k3_kernels.kernel_set import KernelSet
from k3_kernels.linear.rounded import ROUNDINGS, Array, Rounded, Width, cut
from k3_kernels.pages import prefer_huge_pages, release
from k3_plugin.checkpoint.shard import DTYPE_NAMES, Shard
from k3_plugin.errors import K3Error

FORMAT = 1  # a change to the layout or to a rounding needs a new number
# Each block of rows has a checksum, so that a rank reads no more than its own rows.
_BLOCK_ROWS, _CHECKSUM_BYTES = 256, 16
_PAGE = 4096


class DamagedFileError(K3Error):
    pass


class Original(NamedTuple):
    """A whole weight of the checkpoint, and the width that it is rounded to."""

    read: Callable[[], Tensor]  # for fp16 this makes a copy, so none is kept
    shape: tuple[int, ...]
    width: Width

    def arrays(self) -> dict[str, Array]:
        rows, columns = self.shape
        checksums = Array((-(-rows // _BLOCK_ROWS), _CHECKSUM_BYTES), torch.uint8)
        return {**ROUNDINGS[self.width].arrays(rows, columns), "checksums": checksums}


def key_of(originals: Mapping[str, Original]) -> str:
    """Hashes every byte of the weights, since a file must not outlive the smallest repair."""

    def digest(name: str) -> bytes:
        read, (rows, columns), width = originals[name]
        weight = read()
        label = f"{name}\0{width}\0{DTYPE_NAMES[weight.dtype]}\0{rows},{columns}\0"
        hashed = blake3(label.encode()).update(_bytes(weight))
        release(weight)
        return hashed.digest()

    with _threads() as threads:
        return blake3(b"".join(threads.map(digest, sorted(originals)))).hexdigest(16)


def write(path: Path, key: str, originals: Mapping[str, Original], kernels: KernelSet) -> None:
    """Rounds the weights into a file, a block at a time, and returns once that is on disk."""
    header, starts = _header(key, originals)
    with open(path, "wb", opener=partial(os.open, mode=0o600)) as file:
        file.write(header)
        for name, original in originals.items():
            fields, done = original.arrays(), dict.fromkeys(original.arrays(), 0)
            weight = original.read()
            for block, rows in enumerate(weight.split(_BLOCK_ROWS)):
                arrays = list(map(_bytes, quantize(kernels, rows, original.width)[:-1]))
                checksum = memoryview(_checksum(key, name, block, arrays))
                for field, data in zip(fields, [*arrays, checksum], strict=True):
                    file.seek(starts[f"{name}.{field}"] + done[field])
                    done[field] += file.write(data)
            release(weight)
        file.flush()
        os.fsync(file.fileno())
        # Pages that a rank reads in itself can be huge ones, and lie on its own NUMA node.
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read(
    path: Path, key: str, originals: Mapping[str, Original], rows: Mapping[str, range]
) -> dict[str, Rounded]:
    """Maps the whole weights, and checks the `rows` of each that the caller will use."""
    try:
        shard = Shard(path)
    except K3Error:
        raise DamagedFileError(f"{path} is unreadable, cut off or damaged in its header") from None

    def mapped(name: str, array: Array) -> Tensor:
        entry = shard.entries.get(name)
        if not entry or (entry.dtype, entry.shape) != (DTYPE_NAMES[array.dtype], array.shape):
            raise DamagedFileError(f"{path} lacks {name}, or has it in another shape")
        prefer_huge_pages(tensor := shard.tensor(name))
        return tensor

    weights, checksums = {}, {}
    for name, original in originals.items():
        *arrays, checksums[name] = (mapped(f"{name}.{f}", a) for f, a in original.arrays().items())
        weights[name] = ROUNDINGS[original.width].weight(*arrays, original.shape[1])

    def check(name: str, block: int) -> None:
        part = cut(weights[name], range(block * _BLOCK_ROWS, (block + 1) * _BLOCK_ROWS))
        if _checksum(key, name, block, map(_bytes, part[:-1])) != _bytes(checksums[name][block]):
            raise DamagedFileError(f"{path} fails the checksum of {name}")

    with _threads() as threads:
        for done in [threads.submit(check, n, block) for n in rows for block in _blocks(rows[n])]:
            done.result()
    return weights


def _header(key: str, originals: Mapping[str, Original]) -> tuple[bytes, dict[str, int]]:
    """Returns a safetensors header that fills whole pages, and where each array then starts."""
    arrays = {f"{n}.{f}": array for n, o in originals.items() for f, array in o.arrays().items()}
    entries: dict[str, Any] = {}
    end = 0
    # With the larger powers of two first, each array is as aligned as its own size allows.
    for name, array in sorted(arrays.items(), key=lambda item: -(item[1].nbytes & -item[1].nbytes)):
        start, end = end, end + array.nbytes
        dtype = DTYPE_NAMES[array.dtype]
        entries[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": [start, end]}
    text = json.dumps({"__metadata__": {"k3_rounded": str(FORMAT), "key": key}, **entries}).encode()
    text += b" " * (-(8 + len(text)) % _PAGE)
    header = len(text).to_bytes(8, "little") + text
    return header, {name: len(header) + entry["data_offsets"][0] for name, entry in entries.items()}


def _blocks(rows: range) -> Iterator[int]:
    yield from range(rows.start // _BLOCK_ROWS, -(-rows.stop // _BLOCK_ROWS))


def _checksum(key: str, name: str, block: int, arrays: Iterable[memoryview]) -> bytes:
    digest = blake3(f"{key}\0{name}\0{block}\0".encode())
    for data in arrays:
        digest.update(data)
    return digest.digest(_CHECKSUM_BYTES)


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.flatten().view(torch.uint8).numpy().data


def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(torch.get_num_threads())
