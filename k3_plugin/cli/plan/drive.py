"""Finds the room and the speed of the drive that holds a checkpoint, or would hold it."""

import mmap
import os
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import constants
from huggingface_hub.file_download import repo_folder_name

# As many reads as the pager keeps in flight, and as long.
_READERS, PIECE_BYTES = 8, 2**22
_SAMPLE_BYTES = 2**30


@dataclass(frozen=True)
class Drive:
    folder: Path  # the checkpoint's, or else the nearest to it that exists
    shards: tuple[Path, ...]  # those that are there already

    @classmethod
    def of(cls, model: str) -> "Drive":
        """Takes a folder, or a hub name, whose files go to Hugging Face's cache."""
        if Path(model).is_dir():
            return cls.under(Path(model), "*.safetensors")
        repository = repo_folder_name(repo_id=model, repo_type="model")
        return cls.under(Path(constants.HF_HUB_CACHE, repository), "snapshots/*/*.safetensors")

    @classmethod
    def under(cls, folder: Path, pattern: str) -> "Drive":
        # Revisions share their files, and a link may have lost its target.
        shards = {path.resolve() for path in folder.glob(pattern) if path.is_file()}
        folder = folder.absolute()
        return cls(next(filter(Path.is_dir, (folder, *folder.parents))), tuple(sorted(shards)))

    @property
    def stored_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.shards)

    @property
    def free_bytes(self) -> int:
        return shutil.disk_usage(self.folder).free

    def is_same(self, other: "Drive") -> bool:
        return self.folder.stat().st_dev == other.folder.stat().st_dev

    def measure(self) -> float:
        """Returns the bytes a second that parallel direct reads get. Raises OSError if it cannot.

        Without a large shard to read, it writes a file with no name, which cannot be left over.
        """
        for shard in self.shards:
            if 512 * shard.stat().st_blocks >= _SAMPLE_BYTES:
                return read_speed(shard)
        with tempfile.TemporaryFile(dir=self.folder) as file:
            noise = os.urandom(PIECE_BYTES)  # which no file system can compress
            for _ in range(max(min(_SAMPLE_BYTES, self.free_bytes // 4) // PIECE_BYTES, 1)):
                file.write(noise)
            file.flush()
            os.fsync(file.fileno())
            return read_speed(Path(f"/proc/self/fd/{file.fileno()}"))


def read_speed(path: Path) -> float:
    """Times direct reads of pieces from all over a file."""
    pieces = range(0, path.stat().st_size, PIECE_BYTES)
    return time_direct_reads(path, pieces[:: max(len(pieces) * PIECE_BYTES // _SAMPLE_BYTES, 1)])


def time_direct_reads(path: Path, starts: range | list[int], size: int = PIECE_BYTES) -> float:
    """Returns the bytes a second of reading `size` bytes at each start, past the page cache."""
    file, left = os.open(path, os.O_RDONLY | os.O_DIRECT), iter(starts)

    def read_some(_: int) -> int:
        with mmap.mmap(-1, size) as aligned:
            return sum(os.preadv(file, [aligned], start) for start in left)

    try:
        with ThreadPoolExecutor(_READERS) as readers:
            began = time.perf_counter()
            return sum(readers.map(read_some, range(_READERS))) / (time.perf_counter() - began)
    finally:
        os.close(file)
