"""A cache folder: record files and their index, shared by any number of processes.

Files are written and deleted only inside an index transaction, under the folder's lock. That keeps
the budget exact, and limits what a crash can leave behind; see docs/cache-format.md.
"""

import contextlib
import errno
import fcntl
import os
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path

from k3_plugin.cache.faults import CacheError, Fault, TierLabel
from k3_plugin.cache.metrics import Metrics
from k3_plugin.cache.settings import CacheSettings
from k3_plugin.cache.tiers.index import SCHEMA, Index
from k3_plugin.cache.tiers.notes import Notes
from k3_plugin.cache.tiers.rebuild import list_records
from k3_plugin.system.private_files import make_private_folder, write_private_file

_OS_FAULTS = {
    **dict.fromkeys([errno.ENOSPC, errno.EDQUOT, errno.EFBIG], Fault.DISK_FULL),
    **dict.fromkeys([errno.EROFS, errno.EACCES, errno.EPERM], Fault.READ_ONLY),
    **dict.fromkeys([errno.EIO, errno.EISDIR], Fault.IO_ERROR),
    errno.ENOENT: Fault.GONE,
}
_SQLITE_FAULTS = {
    **dict.fromkeys([sqlite3.SQLITE_READONLY, sqlite3.SQLITE_CANTOPEN], Fault.READ_ONLY),
    **dict.fromkeys([sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB], Fault.DAMAGED_INDEX),
    sqlite3.SQLITE_ERROR: Fault.DAMAGED_INDEX,  # our queries are fixed, so a table is missing
    sqlite3.SQLITE_FULL: Fault.DISK_FULL,
}


@contextlib.contextmanager
def as_faults() -> Iterator[None]:
    """Turn the errors of the file system and of SQLite into a `CacheError`."""
    try:
        yield
    except OSError as error:
        raise CacheError(_OS_FAULTS.get(error.errno or 0, Fault.UNAVAILABLE), str(error)) from error
    except sqlite3.Error as error:
        code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
        raise CacheError(_SQLITE_FAULTS.get(code, Fault.UNAVAILABLE), f"index: {error}") from error


def _try_to_lock(file: int) -> bool:
    with contextlib.suppress(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


class Folder:
    def __init__(self, settings: CacheSettings, metrics: Metrics) -> None:
        # A later format gets a folder of its own beside this one, and can migrate from it.
        self.path = settings.folder / "v1"
        self._index_path = self.path / "index.sqlite"
        self._metrics, self._lock_timeout = metrics, settings.timeout
        self._idle: list[tuple[sqlite3.Connection, int]] = []
        self._damaged_inode: int | None = None

    def record_path(self, record: int) -> Path:
        return Path(self._record_name(record))

    def read_file(self, record: int, into: memoryview) -> int:
        # With no `Path`, which takes a tenth as long to make as a page does to read.
        with as_faults(), open(self._record_name(record), "rb") as file:  # noqa: PTH123
            return file.readinto(into)

    def record_files(self) -> Iterator[tuple[int, Path]]:
        for path in self.path.glob("records/*/*.k3c"):
            with contextlib.suppress(ValueError):
                yield int(path.stem, 16), path

    @contextlib.contextmanager
    def reading(self) -> Iterator[Index]:
        """Open the index for reading, without waiting for any writer."""
        with as_faults():
            inode = self._index_path.stat().st_ino
        with self._connected(inode) as db:
            yield Index(db, self.delete_file)

    @contextlib.contextmanager
    def writing(self) -> Iterator[Index]:
        """Open a transaction, after repairing whatever a crash or damage left."""
        with as_faults(), self._locked():
            if not self._index_is_usable():
                self._rebuild()
            with self.reading() as index:
                self._delete_unlisted(index)
                Notes(index).create()
                try:
                    with index.db:
                        yield index
                finally:
                    self._delete_unlisted(index)

    @contextlib.contextmanager
    def sole_turn(self, name: str, patience: float = 0) -> Iterator[bool]:
        """Hold a lock among the processes that share the folder. Yield whether it came in time."""
        with as_faults():
            lock = os.open(self.path / name, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            deadline = time.monotonic() + patience
            while not (is_ours := _try_to_lock(lock)) and time.monotonic() < deadline:
                time.sleep(0.002)
            yield is_ours
        finally:
            os.close(lock)

    def note_forgetting(self) -> None:
        """Tell the servers that share the folder to empty their RAM tiers."""
        with as_faults():
            (self.path / "forgotten").touch(0o600)

    def last_forgetting(self) -> int:
        with contextlib.suppress(OSError):
            return (self.path / "forgotten").stat().st_mtime_ns
        return 0

    def write_file(self, record: int, data: memoryview) -> None:
        path = self.record_path(record)
        make_private_folder(path.parent)
        write_private_file(path, data)

    def delete_file(self, record: int) -> None:
        path = self.record_path(record)
        path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            path.parent.rmdir()

    def check_index(self) -> None:
        """Read the whole index, and raise if it is damaged. The next transaction rebuilds it."""
        with self.reading() as index:
            if (damage := index.value("PRAGMA quick_check(1)")) != "ok":
                raise CacheError(Fault.DAMAGED_INDEX, damage)

    def close(self) -> None:
        while self._idle:
            self._idle.pop()[0].close()

    def _record_name(self, record: int) -> str:
        return f"{self.path}/records/{record >> 12:x}/{record:x}.k3c"

    @contextlib.contextmanager
    def _connected(self, inode: int) -> Iterator[sqlite3.Connection]:
        """Lend a pooled connection to this inode, as another process may replace the index."""
        try:
            with as_faults():
                db = self._take_idle(inode) or self._connect()
                try:
                    yield db
                finally:
                    self._idle.append((db, inode))
        except CacheError as error:
            if error.fault == Fault.DAMAGED_INDEX:
                self._damaged_inode = inode
            raise

    def _take_idle(self, inode: int) -> sqlite3.Connection | None:
        with contextlib.suppress(IndexError):
            while True:
                db, opened = self._idle.pop()
                if opened == inode:
                    return db
                db.close()
        return None

    def _connect(self) -> sqlite3.Connection:
        # Without write access SQLite cannot make its log, but it can read an unchanging file.
        frozen = not os.access(self.path, os.W_OK) and not Path(f"{self._index_path}-shm").exists()
        uri = f"{self._index_path.as_uri()}?{'immutable=1' if frozen else 'mode=rw'}"
        db = sqlite3.connect(uri, uri=True, timeout=self._lock_timeout, check_same_thread=False)
        # Nothing is synced: after a power cut, checksums catch records and the index is rebuilt.
        db.executescript("PRAGMA synchronous = OFF")
        db.executescript("PRAGMA wal_autocheckpoint = 32; PRAGMA journal_size_limit = 0")
        return db

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        make_private_folder(self.path)
        with self.sole_turn("lock", self._lock_timeout) as is_ours:
            if not is_ours:
                raise CacheError(Fault.TIMEOUT, f"another process holds {self.path / 'lock'}")
            yield

    def _index_is_usable(self) -> bool:
        try:
            with self.reading() as index:
                finished = index.value("PRAGMA user_version") == 1
            if finished and self._index_path.stat().st_ino != self._damaged_inode:
                return True
        except CacheError as error:
            if not error.needs_rebuild:
                raise
        if self._index_path.exists() or (self.path / "records").exists():
            rebuilding = CacheError(Fault.DAMAGED_INDEX, "rebuilding it from the records")
            self._metrics.fault(TierLabel.DISK, rebuilding)
        return False

    def _rebuild(self) -> None:
        fresh = self.path / "index.new"
        write_private_file(fresh, b"")
        with contextlib.closing(sqlite3.connect(fresh)) as db:
            db.executescript("PRAGMA journal_mode = OFF; PRAGMA auto_vacuum = FULL;" + SCHEMA)
            with db:
                list_records(Index(db, self.delete_file), self.record_files())
            db.execute("PRAGMA journal_mode = WAL")
        self.close()
        for suffix in ("-wal", "-shm"):
            Path(f"{self._index_path}{suffix}").unlink(missing_ok=True)
        fresh.replace(self._index_path)
        self._damaged_inode = None

    def _delete_unlisted(self, index: Index) -> None:
        """Delete files past the last listed id, backwards so that a crash leaves no gap."""
        first = end = index.next_record
        while self.record_path(end).exists():
            end += 1
        for record in reversed(range(first, end)):
            self.delete_file(record)
