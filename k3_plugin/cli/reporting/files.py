"""Reads and writes the files that a command's flags name."""

from pathlib import Path

from k3_plugin.errors import K3Error


def read_input(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise K3Error(f"{path} cannot be read: {error.strerror}.") from None


def write_output(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:
        raise K3Error(f"{path} cannot be written: {error.strerror}.") from None
