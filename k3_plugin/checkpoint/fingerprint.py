"""Tells one set of weights from another without reading them all.

Every tensor counts with its name, dtype, shape and some of its bytes, so the result survives a
copy or a re-sharding, and changes with a fine-tune. It is part of every cache key: do not alter it.
"""

import contextlib
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from blake3 import blake3

from k3_plugin.checkpoint.index import open_shards
from k3_plugin.checkpoint.shard import Entry, Shard
from k3_plugin.system.private_files import make_private_folder, write_private_file

_WINDOW = 4096
_READERS = 16


def fingerprint(folder: Path, memo_folder: Path | None = None) -> str:
    """Hashes the weights. K3's take 2.6 GB of reads, so the result is kept until they change."""
    memo = memo_folder and memo_folder / file_stamps(folder)
    if memo:
        with contextlib.suppress(OSError, ValueError):
            if len(known := memo.read_text()) == 64 and bytes.fromhex(known):
                return known

    names: dict[Shard, list[str]] = {}
    for name, shard in open_shards(folder).items():
        names.setdefault(shard, []).append(name)
    with ThreadPoolExecutor(_READERS) as readers:
        digests = [
            digest for part in readers.map(_digests, names, names.values()) for digest in part
        ]
    result = blake3(b"".join(sorted(digests))).hexdigest()

    if memo:
        with contextlib.suppress(OSError):  # a read-only cache can still be read
            make_private_folder(memo.parent)
            write_private_file(memo, result.encode())
    return result


def file_stamps(folder: Path) -> str:
    """Hashes each file's size and times, with the change time, which no tool can set back."""
    stamps = blake3()
    # `**` alone enters no folder that is a link, as one to another drive is.
    patterns = ("*.safetensors", "*/**/*.safetensors", "*.index.json")
    for path in sorted(path for pattern in patterns for path in folder.glob(pattern)):
        with contextlib.suppress(OSError):
            s = path.stat()
            stamps.update(ascii((path, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns)).encode())
    return stamps.hexdigest(16)


def _digests(shard: Shard, names: list[str]) -> list[bytes]:
    digests = []
    with shard.path.open("rb", buffering=0) as file:
        for name in sorted(names, key=lambda name: shard.entries[name].start):
            entry = shard.entries[name]
            label = f"{name}\0{entry.dtype}\0{','.join(map(str, entry.shape))}\0".encode()
            digest = blake3(label)
            for offset, size in _windows(name, entry, int.from_bytes(digest.digest(8), "little")):
                digest.update(os.pread(file.fileno(), size, entry.start + offset))
            digests.append(digest.digest())
    return digests


def _windows(name: str, entry: Entry, seed: int) -> Iterator[tuple[int, int]]:
    size = entry.end - entry.start
    whole_up_to, count = (64 << 10, 1) if ".experts." in name else (1 << 20, 64)
    if size <= whole_up_to:
        yield 0, size
    else:
        stride = size // count
        for index in range(count):
            yield index * stride + seed % (stride - _WINDOW), _WINDOW
