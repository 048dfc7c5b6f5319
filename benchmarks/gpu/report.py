"""The report: a file of JSON lines, to which several processes append as they work.

The first line describes the run. Each later one is a `Record` of an *item*, such as one test or one
timing. An item has a line when it starts and another when it ends, so after a crash the file holds
every result so far, and names what was running.
"""

import fcntl
import json
import math
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple, get_args

FORMAT = 1
OURS = "ours"  # the item that the others of its case are compared with
COPY = "A copy on the GPU"  # the case that gives the memory's bandwidth
WHOLE_STAGE = "the whole stage"  # the item that says whether a stage reached its end

Status = Literal["started", "passed", "skipped", "failed", "crashed", "unfinished"]

_HEADER = {"gpu": str, "architecture": str, "versions": str, "rehearsal": bool, "stages": list}


class ReportError(Exception):
    pass


class Outcome(NamedTuple):
    status: Status
    detail: str = ""
    figures: dict[str, float] = {}  # noqa: RUF012
    tiles: dict[str, dict[str, int]] = {}  # noqa: RUF012


class Record(NamedTuple):
    stage: str
    case: str
    item: str
    process: int
    outcome: Outcome


class Report:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._records: dict[tuple[str, str, str], Record] = {}
        try:
            with path.open("rb") as file:
                self.header: dict[str, Any] = json.loads(file.readline())
                self._read_to, self._lines = file.tell(), 1
            version = self.header["format"]
            sound = all(isinstance(self.header.get(key), kind) for key, kind in _HEADER.items())
            sound = sound and all(isinstance(stage, str) for stage in self.header["stages"])
        except OSError as error:
            raise ReportError(f"{path} cannot be read: {error.strerror}.") from None
        except (ValueError, KeyError, TypeError):
            raise ReportError(f"{path} is not a report of `python -m benchmarks.gpu`.") from None
        if version != FORMAT:
            raise ReportError(f"{path} has format {version}, and this version reads {FORMAT}.")
        if not sound:
            raise ReportError(f"Line 1 of {path} is damaged.")
        self.records()

    @classmethod
    def create(cls, path: Path, header: dict[str, Any]) -> "Report":
        try:
            with path.open("x") as file:
                file.write(json.dumps({"format": FORMAT} | header) + "\n")
        except OSError as error:
            raise ReportError(f"{path} cannot be created: {error.strerror}.") from None
        return cls(path)

    def records(self, stage: str | None = None) -> list[Record]:
        """Returns each item's latest record. A last line that a crash cut short is left out."""
        with self.path.open("rb") as file:
            file.seek(self._read_to)
            for line in file:
                if not line.endswith(b"\n") and not _is_json(line):
                    break
                self._read_to, self._lines = self._read_to + len(line), self._lines + 1
                if line.strip():
                    record = self._parse(line)
                    self._records[record[:3]] = record
        return [record for record in self._records.values() if stage in (None, record.stage)]

    def add(self, stage: str, case: str, item: str, outcome: Outcome) -> None:
        with self.locked() as file:
            _append(file, Record(stage, case, item, os.getpid(), outcome))

    def claim(self, stage: str, case: str, item: str) -> bool:
        """Starts an item, unless some process has started it already."""
        with self.locked() as file:
            self.records()
            if is_free := (stage, case, item) not in self._records:
                _append(file, Record(stage, case, item, os.getpid(), Outcome("started")))
        return is_free

    @contextmanager
    def locked(self) -> Iterator[BinaryIO]:
        with self.path.open("ab", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield file

    def _parse(self, line: bytes) -> Record:
        try:
            fields = json.loads(line)
            place = [fields.pop(name) for name in Record._fields[:-1]]
            outcome = Outcome(**fields)
            sound = (
                all(isinstance(text, str) for text in (*place[:3], outcome.detail))
                and outcome.status in get_args(Status)
                and all(0 <= figure < math.inf for figure in outcome.figures.values())
                and all(type(n) is int for tiles in outcome.tiles.values() for n in tiles.values())
            )
        except (ValueError, KeyError, TypeError, AttributeError):
            sound = False
        if not sound:
            raise ReportError(f"Line {self._lines} of {self.path} is damaged.")
        return Record(*place, outcome)


def tally(report: Report, stage: str) -> str:
    counts = Counter(r.outcome.status for r in report.records(stage) if r.item != WHOLE_STAGE)
    return ", ".join(f"{count} {status}" for status, count in counts.items()) or "nothing ran"


def _append(file: BinaryIO, record: Record) -> None:
    fields = record._asdict()
    fields |= {name: value for name, value in fields.pop("outcome")._asdict().items() if value}
    file.write(json.dumps(fields).encode() + b"\n")
    os.fsync(file.fileno())  # a fault on a GPU can take the machine down


def _is_json(line: bytes) -> bool:
    try:
        json.loads(line)
    except ValueError:
        return False
    return True
