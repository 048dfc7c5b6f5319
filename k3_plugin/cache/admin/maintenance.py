"""Counts, verifies and prunes the records in a cache folder."""

import contextlib
import json
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from k3_plugin.cache.faults import CacheError, Fault
from k3_plugin.cache.format.record import Sealer
from k3_plugin.cache.format.regions import Region
from k3_plugin.cache.tiers.disk import DiskTier
from k3_plugin.cache.tiers.eviction import SUPERSEDED, ConversationLru
from k3_plugin.cache.tiers.folder import Folder, as_faults
from k3_plugin.cache.tiers.notes import Notes


def statistics(folder: Folder, given_budget: int | None = None) -> dict[str, Any]:
    """Describe a folder. `given_budget` counts only if no server has noted its own."""
    with folder.reading() as index:
        notes = Notes(index)
        budget = given_budget if (noted := notes.budget()) is None else noted
        value = index.value
        snapshot_bytes = value("SELECT sum(bytes) FROM records WHERE piece LIKE 'state%'")
        models = map(json.loads, index.column("SELECT json FROM identities"))
        return {
            "bytes": index.total_bytes,
            "budget_bytes": budget or DiskTier(folder, None).budget_for(index),
            "budget_from": "K3_CACHE_DISK" if budget else "a quarter of the free space",
            "snapshot_bytes": snapshot_bytes or 0,
            "records": value("SELECT count(*) FROM records"),
            "pages": value("SELECT count(DISTINCT node) FROM records WHERE piece LIKE 'page%'"),
            "snapshots": value("SELECT count(*) FROM tips WHERE snapshot"),
            "superseded_snapshots": value("SELECT count(*) FROM tips WHERE rank = ?", SUPERSEDED),
            "snapshots_to_upload": notes.count_uploads(),
            "models": [f"{model['weights'][:16]} in {model['dtype']}" for model in models],
        }


@dataclass
class Verdict:
    good: int = 0
    under_another_secret: int = 0
    bad: dict[str, str] = field(default_factory=dict)


def verify(
    folder: Folder, secret: str | None, repair: bool, progress: Callable[[list[Any]], Iterable[Any]]
) -> Verdict:
    folder.check_index()
    with folder.reading() as index:
        listing = "SELECT records.id, key, piece FROM records JOIN nodes ON node = nodes.id"
        rows = index.db.execute(listing).fetchall()

    sealer, verdict, disk = Sealer(secret), Verdict(), DiskTier(folder, None)
    for number, key, name in progress(rows):
        path, region = folder.record_path(number), Region.named(name)
        if region is None:
            raise CacheError(Fault.DAMAGED_INDEX, f"it lists a region called {name!r}")
        try:
            with as_faults():
                record = np.fromfile(path, np.uint8) if path.is_file() else None
            if record is None:
                raise CacheError(Fault.GONE, "it is missing")
            sealer.check(record, key, region)
            verdict.good += 1
        except CacheError as error:
            if error.fault == Fault.UNAUTHENTICATED:
                verdict.under_another_secret += 1
                continue
            with folder.reading() as index:
                if index.records(key).get(region) != number:  # evicted since the listing
                    continue
            verdict.bad[str(path)] = str(error)
            if repair:
                disk.discard(key, region)
    return verdict


def prune(folder: Folder, max_bytes: int | None = None, unused_for: float | None = None) -> int:
    """Evict to the limits, remove what can never be restored, and return the bytes freed."""
    with contextlib.suppress(CacheError):
        folder.check_index()
    with folder.writing() as index:
        before, now = index.total_bytes, time.time()
        policy = ConversationLru(index, before if max_bytes is None else max_bytes)
        policy.release_abandoned_pages(now)
        if unused_for is not None:
            for node in index.column("SELECT node FROM tips WHERE used < ?", now - unused_for):
                index.evict(node)
        policy.shrink_to(policy.budget)

        listed = set(index.column("SELECT id FROM records"))
        strays = [(number, path) for number, path in folder.record_files() if number not in listed]
        freed = before - index.total_bytes + sum(path.stat().st_size for _, path in strays)
        for number, _ in strays:
            folder.delete_file(number)
        return freed
