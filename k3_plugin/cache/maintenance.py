"""Looks over a cache folder, or tidies it. All of this is safe while servers use it."""

import contextlib
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from k3_plugin.cache.eviction import SUPERSEDED, Policy
from k3_plugin.cache.keys import Identity
from k3_plugin.cache.metrics import CacheFault
from k3_plugin.cache.pieces import Piece
from k3_plugin.cache.record import Sealer
from k3_plugin.cache.tiers.disk import DiskTier
from k3_plugin.cache.tiers.folder import Folder, as_faults


def statistics(folder: Folder) -> dict[str, Any]:
    with folder.reading() as index:
        value = index.value
        identities = map(Identity.from_json, index.identities())
        return {
            "bytes": index.total_bytes,
            "snapshot_bytes": value("SELECT sum(bytes) FROM records WHERE piece LIKE 'state%'")
            or 0,
            "records": value("SELECT count(*) FROM records"),
            "pages": value("SELECT count(DISTINCT node) FROM records WHERE piece LIKE 'page%'"),
            "snapshots": value("SELECT count(*) FROM tips WHERE snapshot"),
            "superseded_snapshots": value("SELECT count(*) FROM tips WHERE rank = ?", SUPERSEDED),
            "models": [f"{identity.weights[:16]} in {identity.dtype}" for identity in identities],
        }


@dataclass
class Verdict:
    good: int = 0
    under_another_secret: int = 0
    bad: dict[str, str] = field(default_factory=dict)


def verify(
    folder: Folder,
    secret: str | None,
    repair: bool,
    progress: Callable[[list[Any]], Iterable[Any]] = iter,
) -> Verdict:
    folder.check_index()
    with folder.reading() as index:
        listing = "SELECT records.id, key, piece FROM records JOIN nodes ON node = nodes.id"
        rows = index.db.execute(listing).fetchall()

    sealer, verdict, disk = Sealer(secret), Verdict(), DiskTier(folder, None)
    for number, key, name in progress(rows):
        path, piece = folder.record_path(number), Piece.named(name)
        if piece is None:
            raise CacheFault("damaged_index", f"it lists a piece called {name!r}")
        try:
            with as_faults():
                record = np.fromfile(path, np.uint8) if path.is_file() else None
            if record is None:
                raise CacheFault("gone", "it is missing")
            sealer.check(record, key, piece)
            verdict.good += 1
        except CacheFault as fault:
            if fault.cause == "unauthenticated":
                verdict.under_another_secret += 1
                continue
            with folder.reading() as index:
                if index.records(key).get(piece) != number:  # evicted since the listing
                    continue
            verdict.bad[str(path)] = str(fault)
            if repair:
                disk.discard(key, piece)
    return verdict


def prune(folder: Folder, max_bytes: int | None = None, unused_for: float | None = None) -> int:
    """Returns the bytes freed. With no limits, it removes only what can never be restored."""
    with contextlib.suppress(CacheFault):
        folder.check_index()
    with folder.writing() as index:
        before, now = index.total_bytes, time.time()
        policy = Policy(index, before if max_bytes is None else max_bytes)
        policy.release_abandoned_pages(now)
        if unused_for is not None:
            stale = index.db.execute("SELECT node FROM tips WHERE used < ?", (now - unused_for,))
            for (node,) in stale.fetchall():
                index.evict(node)
        policy.shrink_to(policy.budget)

        listed = {number for (number,) in index.db.execute("SELECT id FROM records")}
        strays = [(number, path) for number, path in folder.record_files() if number not in listed]
        freed = before - index.total_bytes + sum(path.stat().st_size for _, path in strays)
        for number, _ in strays:
            folder.delete_file(number)
        return freed
