"""What the index knows beyond the records' headers: owners, unfinished uploads and the budget.

The notes are tables of their own, so an index that lacks them is still valid. Triggers remove a
node's notes with it, whichever release evicts it. A rebuilt index starts with none.
"""

from k3_plugin.cache.format.keys import Key
from k3_plugin.cache.tiers.index import Index

_SCHEMA = """
BEGIN;
CREATE TABLE notes (name TEXT PRIMARY KEY, value) WITHOUT ROWID;
INSERT INTO notes VALUES ('version', 1);
CREATE TABLE owners (node INTEGER PRIMARY KEY, mark TEXT NOT NULL);
CREATE TABLE uploads (
    id INTEGER PRIMARY KEY AUTOINCREMENT, node INTEGER NOT NULL, destination BLOB NOT NULL,
    writer TEXT NOT NULL, UNIQUE (node, destination, writer));
CREATE TRIGGER noted AFTER DELETE ON nodes BEGIN
    DELETE FROM owners WHERE node = old.id; DELETE FROM uploads WHERE node = old.id; END;
COMMIT;
"""


class Notes:
    """Reads and writes the notes. `Folder.writing` has made their tables before any write."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._exist = bool(index.value("SELECT 1 FROM sqlite_master WHERE name = 'notes'"))

    def create(self) -> None:
        if not self._exist:
            self._index.db.executescript(_SCHEMA)

    def budget(self) -> int | None:
        """Return the `K3_CACHE_DISK` of the last server to start, or 0 if it had none."""
        query = "SELECT value FROM notes WHERE name = 'budget'"
        return self._index.value(query) if self._exist else None

    def set_budget(self, size: int) -> None:
        self._index.db.execute("REPLACE INTO notes VALUES ('budget', ?)", (min(size, 2**62),))

    def owner(self, first_page: Key) -> str | None:
        query = "SELECT mark FROM nodes JOIN owners ON node = id WHERE key = ?"
        return self._index.value(query, first_page) if self._exist else None

    def set_owner(self, first_page: Key, mark: str) -> None:
        query = "INSERT OR IGNORE INTO owners SELECT id, ? FROM nodes WHERE key = ?"
        self._index.db.execute(query, (mark, first_page))

    def owners(self) -> list[tuple[Key, str | None]]:
        """Return every prompt's first page, with its owner's mark if that is known."""
        query = "SELECT key, mark FROM nodes LEFT JOIN owners ON node = id WHERE parent IS NULL"
        return self._index.db.execute(query).fetchall()

    def add_upload(self, key: Key, destination: bytes, writer: str) -> int | None:
        """Note that a rank owes the remote tier a snapshot. Return None if that was evicted."""
        query = "REPLACE INTO uploads SELECT NULL, id, ?, ? FROM nodes WHERE key = ?"
        added = self._index.db.execute(query, (destination, writer, key))
        return added.lastrowid if added.rowcount else None

    def uploads(self, destination: bytes) -> dict[Key, list[int]]:
        """Return the ids of the unfinished uploads by snapshot, the newest first."""
        query = (
            "SELECT key, uploads.id FROM uploads JOIN nodes ON node = nodes.id "
            "WHERE destination = ? ORDER BY uploads.id DESC"
        )
        found: dict[Key, list[int]] = {}
        for key, upload in self._index.db.execute(query, (destination,)) if self._exist else ():
            found.setdefault(key, []).append(upload)
        return found

    def count_uploads(self) -> int:
        return self._index.value("SELECT count(DISTINCT node) FROM uploads") if self._exist else 0

    def finish_uploads(self, uploads: list[int]) -> None:
        self._index.db.executemany("DELETE FROM uploads WHERE id = ?", zip(uploads))
