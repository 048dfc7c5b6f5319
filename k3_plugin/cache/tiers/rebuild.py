"""Makes a new index from the headers of a folder's records."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from k3_plugin.cache.faults import CacheError
from k3_plugin.cache.format.record import HEADER_BYTES, Header, parse_header
from k3_plugin.cache.format.regions import Kind
from k3_plugin.cache.tiers.index import Index, disk_cost


def list_records(index: Index, files: Iterable[tuple[int, Path]]) -> None:
    """Add record files to an index. Delete any that is cut off, or whose earlier pages are gone."""
    found: list[tuple[Header, int, Path]] = []
    for record, path in list(files):
        if header := _header(path):
            found.append((header, record, path))
        else:
            path.unlink()

    found.sort(key=lambda entry: (entry[0].depth, entry[0].region.kind))
    for (key, parent, depth, region), record, path in found:
        chain = [key] if depth == 1 else [parent, key]
        if (depth > 1 and index.node(parent) is None) or region in index.records(key):
            path.unlink()
            continue
        status = path.stat()
        node = index.ensure_node(chain, len(chain), status.st_mtime)
        index.add_record(node, region, disk_cost(status.st_size), record)
        if region.kind == Kind.STATE:
            index.mark_snapshot(node, status.st_mtime)


def _header(path: Path) -> Header | None:
    with contextlib.suppress(CacheError):
        if path.is_file():
            with path.open("rb") as file:
                header, size, _ = parse_header(file.read(HEADER_BYTES))
            return header if path.stat().st_size == HEADER_BYTES + size else None
    return None
