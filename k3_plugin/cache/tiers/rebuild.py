"""Makes a new index from the headers of a folder's records."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from k3_plugin.cache.index import Index, charge
from k3_plugin.cache.metrics import CacheFault
from k3_plugin.cache.pieces import Kind
from k3_plugin.cache.record import HEADER_BYTES, Header, parse_header


def list_records(index: Index, files: Iterable[tuple[int, Path]]) -> None:
    """Deletes those that are cut off, or that no chain of pages leads to."""
    found: list[tuple[Header, int, Path]] = []
    for record, path in list(files):
        if header := _header(path):
            found.append((header, record, path))
        else:
            path.unlink()

    found.sort(key=lambda entry: (entry[0].depth, entry[0].piece.kind))
    for (key, parent, depth, piece), record, path in found:
        chain = [key] if depth == 1 else [parent, key]
        if (depth > 1 and index.node(parent) is None) or piece in index.records(key):
            path.unlink()
            continue
        status = path.stat()
        node = index.reach(chain, len(chain), status.st_mtime)
        index.add_record(node, piece, charge(status.st_size), record)
        if piece.kind == Kind.STATE:
            index.mark_snapshot(node, status.st_mtime)


def _header(path: Path) -> Header | None:
    with contextlib.suppress(CacheFault):
        if path.is_file():
            with path.open("rb") as file:
                header, size, _ = parse_header(file.read(HEADER_BYTES))
            return header if path.stat().st_size == HEADER_BYTES + size else None
    return None
