"""Files that only their owner can read, whatever the umask."""

import os
from pathlib import Path


def make_private_folder(path: Path) -> None:
    """`mkdir(parents=True)` would give the parents the default mode."""
    if not path.parent.exists():
        make_private_folder(path.parent)
    path.mkdir(mode=0o700, exist_ok=True)


def write_private_file(path: Path, data: bytes | memoryview) -> None:
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(data)
