"""Replays requests through the real index and policy, with sizes but no data."""

import sqlite3
from bisect import bisect_left
from collections.abc import Iterable
from typing import NamedTuple

from k3_plugin.cache.format.keys import Chain
from k3_plugin.cache.format.regions import Kind, Region
from k3_plugin.cache.tiers.eviction import Lru, touch
from k3_plugin.cache.tiers.index import SCHEMA, Index

_PAGE, _STATE = Region(Kind.PAGE, range(1)), Region(Kind.STATE, range(1))


class Request(NamedTuple):
    tokens: int
    chain: Chain  # of the whole pages before its last token


class Sizes(NamedTuple):
    page_tokens: int
    page_bytes: int
    snapshot_bytes: int


def hit_rate(
    requests: Iterable[Request], sizes: Sizes, budget: int, policy_class: type[Lru]
) -> float:
    """Return the share of prompt tokens restored. Snapshots are taken where prompts end or part."""
    db = sqlite3.connect(":memory:")
    db.executescript(SCHEMA)
    index = Index(db, delete_file=lambda record: None)
    policy = policy_class(index, budget)

    asked = restored = 0
    for now, (tokens, chain) in enumerate(requests):
        stored = bisect_left(chain, True, key=lambda key: index.node(key) is None)
        resumed, node = next(index.snapshots(chain[:stored]), (0, 0))
        touch(index, node, now)
        asked += tokens
        restored += resumed * sizes.page_tokens
        for end in sorted({stored, len(chain)} - {0, resumed}):
            if end * sizes.page_bytes + sizes.snapshot_bytes <= budget:
                for depth in range(stored + 1, end + 1):
                    policy.admit(chain, depth, _PAGE, sizes.page_bytes, now)
                policy.admit(chain, end, _STATE, sizes.snapshot_bytes, now)
    db.close()
    return restored / max(asked, 1)
