"""Replays requests through the real index and policy, with sizes but no data."""

import sqlite3
from collections.abc import Iterable
from typing import NamedTuple

from k3_plugin.cache.eviction import Lru, touch
from k3_plugin.cache.index import SCHEMA, Index
from k3_plugin.cache.keys import Chain
from k3_plugin.cache.lookup import longest_prefix
from k3_plugin.cache.pieces import Kind, Piece

_PAGE, _STATE = Piece(Kind.PAGE, range(1)), Piece(Kind.STATE, range(1))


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
    """The share of prompt tokens restored, with snapshots at prompt ends and branch points."""
    db = sqlite3.connect(":memory:")
    db.executescript(SCHEMA)
    index = Index(db, delete_file=lambda record: None)
    policy = policy_class(index, budget)

    asked = restored = 0
    for now, (tokens, chain) in enumerate(requests):
        stored = longest_prefix(chain, lambda key: index.node(key) is not None)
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
