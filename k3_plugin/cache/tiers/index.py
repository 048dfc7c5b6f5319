"""What a cache folder holds, as a tree of pages in SQLite.

Each node is a page, and its parent is the page before it in the prompt. A *tip* is a node that has
a snapshot, or a leaf that still waits for one. Eviction removes tips, and a page is removed with
the last tip that it leads to. The column `piece` holds a region's name.
"""

import re
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from k3_plugin.cache.format.keys import Chain, Key
from k3_plugin.cache.format.regions import Kind, Region

SCHEMA = """
CREATE TABLE nodes (id INTEGER PRIMARY KEY, key BLOB NOT NULL UNIQUE, parent INTEGER);
CREATE INDEX children ON nodes (parent);
CREATE TABLE tips (
    node INTEGER PRIMARY KEY, snapshot INTEGER NOT NULL, used REAL NOT NULL,
    rank INTEGER NOT NULL DEFAULT 1, successors INTEGER NOT NULL DEFAULT 0);
CREATE INDEX eviction_order ON tips (rank, used);
CREATE INDEX waiting ON tips (used) WHERE NOT snapshot;
CREATE TABLE records (
    id INTEGER PRIMARY KEY AUTOINCREMENT, node INTEGER NOT NULL, piece TEXT NOT NULL,
    bytes INTEGER NOT NULL, UNIQUE (node, piece));
CREATE TABLE total (bytes INTEGER NOT NULL);
INSERT INTO total VALUES (0);
CREATE TRIGGER added AFTER INSERT ON records BEGIN UPDATE total SET bytes = bytes + new.bytes; END;
CREATE TRIGGER gone AFTER DELETE ON records BEGIN UPDATE total SET bytes = bytes - old.bytes; END;
CREATE TABLE evicted (id INTEGER PRIMARY KEY, key BLOB NOT NULL);
CREATE TABLE identities (json TEXT PRIMARY KEY);
PRAGMA user_version = 1;
"""
_BELOW = (
    "WITH RECURSIVE below (id) AS "
    "(SELECT ? UNION SELECT nodes.id FROM nodes JOIN below ON parent = below.id)"
)
_ENDS_REPLY = 2  # in `tips.snapshot`, where any value but 0 means that there is one
_KEYS_A_QUERY = 256
_LISTED_RECORD = re.compile(r"([0-9A-F]{64}) (\S+) (\d+)")
_EVICTIONS_REMEMBERED = 1000
_BLOCK, _INDEX_BYTES_A_RECORD = 4096, 512


def disk_cost(size: int) -> int:
    """Return what a record of this size counts against the budget, with its index rows."""
    return -(-size // _BLOCK) * _BLOCK + _INDEX_BYTES_A_RECORD


class Index:
    """Queries and edits the tree, in the caller's transaction. Removing a record deletes it."""

    def __init__(self, db: sqlite3.Connection, delete_file: Callable[[int], None]) -> None:
        self.db = db
        self._delete_file = delete_file

    def value(self, query: str, *arguments: object) -> Any:
        row = self.db.execute(query, arguments).fetchone()
        return row and row[0]

    def column(self, query: str, *arguments: object) -> list[Any]:
        return [value for (value,) in self.db.execute(query, arguments)]

    @property
    def total_bytes(self) -> int:
        return self.value("SELECT bytes FROM total")

    @property
    def next_record(self) -> int:
        return (self.value("SELECT seq FROM sqlite_sequence WHERE name = 'records'") or 0) + 1

    def node(self, key: Key) -> int | None:
        return self.value("SELECT id FROM nodes WHERE key = ?", key)

    def has_children(self, node: int) -> bool:
        return bool(self.value("SELECT 1 FROM nodes WHERE parent = ? LIMIT 1", node))

    def records(self, key: Key) -> dict[Region, int]:
        return self.records_of([key])[key]

    def records_of(self, keys: Sequence[Key]) -> dict[Key, dict[Region, int]]:
        """Return the id of each record of each key, by its region.

        A query gives one row, as each row costs a turn at the interpreter's lock.
        """
        query = (
            "SELECT group_concat(hex(key) || ' ' || piece || ' ' || records.id) "
            "FROM nodes JOIN records ON node = nodes.id WHERE key IN"
        )
        found: dict[Key, dict[Region, int]] = {key: {} for key in keys}
        for start in range(0, len(keys), _KEYS_A_QUERY):
            some = keys[start : start + _KEYS_A_QUERY]
            listed = self.value(f"{query} ({','.join('?' * len(some))})", *some)
            for key, name, record in _LISTED_RECORD.findall(listed or ""):
                if region := Region.named(name):
                    found[bytes.fromhex(key)][region] = int(record)
        return found

    def chain_to(self, key: Key) -> list[Key]:
        """Return the keys from a prompt's first page to this one, or none if it is not listed."""
        return self.column(
            "WITH RECURSIVE above (key, parent, height) AS (SELECT key, parent, 0 FROM nodes "
            "WHERE key = ? UNION ALL SELECT nodes.key, nodes.parent, height + 1 FROM above "
            "JOIN nodes ON id = above.parent) SELECT key FROM above ORDER BY height DESC",
            key,
        )

    def record_keys_below(self, node: int) -> list[Key]:
        """Return the key of each record of a page, and of all that follow it."""
        query = "SELECT key FROM below JOIN nodes USING (id) JOIN records ON node = below.id"
        return self.column(f"{_BELOW} {query}", node)

    def snapshots(self, chain: Chain) -> Iterator[tuple[int, int]]:
        """Yield the depth and node of each snapshot on a chain, deepest first."""
        query = "SELECT key, id FROM nodes CROSS JOIN tips ON node = id WHERE snapshot AND key IN"
        for end in range(len(chain), 0, -_KEYS_A_QUERY):
            keys = chain[(start := max(0, end - _KEYS_A_QUERY)) : end]
            if found := dict(self.db.execute(f"{query} ({','.join('?' * len(keys))})", keys)):
                depths = (depth for depth in range(end, start, -1) if chain[depth - 1] in found)
                yield from ((depth, found[chain[depth - 1]]) for depth in depths)

    def ensure_node(self, chain: Chain, depth: int, now: float) -> int:
        """Return the node at `depth`, after making it and its ancestors if they are missing."""
        known = depth
        while known and (parent := self.node(chain[known - 1])) is None:
            known -= 1
        node = parent if known else None
        if known < depth:
            self.db.execute("DELETE FROM tips WHERE node = ? AND NOT snapshot", (node,))
            for key in chain[known:depth]:
                added = self.db.execute("INSERT INTO nodes VALUES (NULL, ?, ?)", (key, node))
                node = added.lastrowid
            self.db.execute("INSERT INTO tips (node, snapshot, used) VALUES (?, 0, ?)", (node, now))
        assert node is not None
        return node

    def add_record(self, node: int, region: Region, size: int, record: int | None = None) -> int:
        row = (record, node, region.name, size)
        added = self.db.execute("INSERT INTO records VALUES (?, ?, ?, ?)", row).lastrowid
        assert added is not None
        return added

    def remove_record(self, record: int) -> None:
        self._delete_file(record)
        self.db.execute("DELETE FROM records WHERE id = ?", (record,))

    def mark_snapshot(self, node: int, now: float, ends_reply: bool = False) -> bool:
        """Make a node a tip with a snapshot. Return False if it was one already."""
        if self.value("SELECT snapshot FROM tips WHERE node = ?", node):
            return False
        query = "REPLACE INTO tips (node, snapshot, used) VALUES (?, ?, ?)"
        self.db.execute(query, (node, _ENDS_REPLY if ends_reply else 1, now))
        return True

    def ends_reply(self, node: int) -> bool:
        return self.value("SELECT snapshot FROM tips WHERE node = ?", node) == _ENDS_REPLY

    def evict(self, node: int) -> None:
        """Release a tip, and remember its key for `k3 cache explain`."""
        note = "INSERT INTO evicted (key) SELECT key FROM nodes WHERE id = ?"
        newest = self.db.execute(note, (node,)).lastrowid or 0
        self.db.execute("DELETE FROM evicted WHERE id <= ?", (newest - _EVICTIONS_REMEMBERED,))
        self.release(node)

    def release(self, node: int) -> None:
        """Remove a tip, with the pages that only it kept."""
        self.db.execute("DELETE FROM tips WHERE node = ?", (node,))
        self._delete_records(node, Kind.STATE)
        current: int | None = node
        while current is not None and not self._is_needed(current):
            parent = self.value("SELECT parent FROM nodes WHERE id = ?", current)
            self._delete_records(current, Kind.PAGE)
            self.db.execute("DELETE FROM nodes WHERE id = ?", (current,))
            current = parent

    def release_subtree(self, node: int) -> None:
        """Remove a page, and so every snapshot that depends on it."""
        for tip in self.column(f"{_BELOW} SELECT node FROM below JOIN tips ON node = id", node):
            self.release(tip)

    def _is_needed(self, node: int) -> bool:
        return self.has_children(node) or self.value("SELECT 1 FROM tips WHERE node = ?", node)

    def _delete_records(self, node: int, kind: Kind) -> None:
        query = "SELECT id FROM records WHERE node = ? AND piece LIKE ?"
        for record in self.column(query, node, f"{kind.name.lower()}%"):
            self.remove_record(record)
