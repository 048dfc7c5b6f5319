"""Really full and really read-only folders."""

import os
import subprocess
from contextlib import contextmanager, suppress

import pytest


@contextmanager
def _mounted(folder, *arguments):
    try:
        subprocess.run(["mount", *map(str, arguments), folder], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs the right to mount a file system")
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


@contextmanager
def small_disk(folder, megabytes):
    """Yields a context in which the disk is full."""

    @contextmanager
    def fill():
        with (folder / "ballast").open("wb", buffering=0) as ballast, suppress(OSError):
            while True:
                ballast.write(bytes(4096))
        yield
        (folder / "ballast").unlink()

    with _mounted(folder, "-t", "tmpfs", "-o", f"size={megabytes}m", "tmpfs"):
        yield fill


@contextmanager
def read_only(folder):
    if os.geteuid() == 0:  # whom modes do not bind
        with _mounted(folder, "--bind", "-o", "ro", folder):
            yield
        return
    modes = {path: path.stat().st_mode for path in (folder, *folder.rglob("*"))}
    for path, mode in modes.items():
        path.chmod(mode & ~0o222)
    try:
        yield
    finally:
        for path, mode in modes.items():
            with suppress(FileNotFoundError):
                path.chmod(mode)
