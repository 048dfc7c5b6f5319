"""Creates files and folders that only their owner can read, whatever the umask."""

import os
from pathlib import Path


def user_cache_folder() -> Path:
    """Returns the plugin's folder among the user's caches. It may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "k3-plugin").expanduser()


def make_private_folder(path: Path) -> None:
    """Creates a folder and its parents. `mkdir(parents=True)` would leave the parents readable."""
    if not path.parent.exists():
        make_private_folder(path.parent)
    path.mkdir(mode=0o700, exist_ok=True)


def write_private_file(path: Path, data: bytes | memoryview) -> None:
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(data)
