"""Formats sizes, tables and progress bars for a terminal."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

Item = TypeVar("Item")


def readable_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} TiB"


def printable(text: str) -> str:
    """Escapes control characters, so that text from a server or a file cannot move the cursor."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def table(rows: Sequence[Sequence[str]]) -> str:
    """Lays out rows, with the first column aligned left and the others right."""
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    padded = ([label.ljust(first), *map(str.rjust, cells, others)] for label, *cells in rows)
    return "\n".join("  ".join(cells).rstrip() for cells in padded)


def progress(items: Iterable[Item], label: str, total: int | None = None) -> Iterable[Item]:
    """Shows a progress bar over `items`, if standard error is a terminal."""
    from tqdm import tqdm

    return tqdm(items, label, total, disable=None, leave=False)
