"""Reads a user's own questions, from JSON Lines or CSV."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from k3_plugin.cli.eval_recall.conversation import Conversation, Question, depth_of
from k3_plugin.errors import K3Error

_NEEDED, _FIELDS = ("question", "answer"), ("question", "answer", "document")
_DELIMITERS = ",;\t|"

Record = tuple[int, dict[str, str]]  # with the line that it starts on


class _LineError(Exception):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


def read_questions(path: Path, turns: int) -> list[Conversation]:
    """Questions on one document become conversations of up to so many turns."""
    by_document: dict[str, list[Question]] = {}
    try:
        text = _text(path)
        is_json = text.lstrip().startswith(("{", "[")) or path.suffix.lower() == ".jsonl"
        for line, record in _json_lines(text) if is_json else _csv_rows(text):
            if empty := [name for name in _NEEDED if not record.get(name)]:
                raise _LineError(line, f"it has no {empty[0]}. Give one, or remove the line.")
            document, answer = record.get("document", ""), record["answer"]
            question = Question(record["question"], answer, depth_of(answer, document))
            by_document.setdefault(document, []).append(question)
    except _LineError as error:
        raise K3Error(f"{path}, {error}") from None
    if not by_document:
        raise K3Error(f"{path} holds no questions.")
    return [
        Conversation(document, questions[start : start + size])
        for document, questions in by_document.items()
        for size in [turns if document else 1]
        for start in range(0, len(questions), size)
    ]


def _text(path: Path) -> str:
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise K3Error(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise _LineError(line, "it is not UTF-8. Save it as UTF-8 JSON Lines or CSV.") from None
    return io.StringIO(text, newline=None).read()


def _json_lines(text: str) -> Iterator[Record]:
    for line, content in enumerate(text.split("\n"), 1):
        if not content.strip():
            continue
        try:
            # Numbers stay as they were written, and a repeated key stays visible.
            pairs = json.loads(content, parse_int=str, parse_float=str, object_pairs_hook=tuple)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            raise _LineError(line, f"it is not JSON ({cause}). Put one object on a line.") from None
        if not isinstance(pairs, tuple):
            raise _LineError(line, 'it must be one object, as {"question": …, "answer": …}.')
        columns = _columns(line, [name for name, _ in pairs])
        yield line, {name: _string(line, name, pairs[n][1]) for name, n in columns.items()}


def _string(line: int, name: str, value: Any) -> str:
    if not isinstance(value, str | None):
        raise _LineError(line, f"its {name} must be text or a number.")
    try:
        return (value or "").strip().encode().decode()
    except UnicodeEncodeError:
        raise _LineError(line, f"its {name} holds half of a surrogate pair.") from None


def _csv_rows(text: str) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # a document is one field
    lines = text.split("\n")
    if not text.strip():
        return
    start, delimiter = _find_header(lines)
    rows = _rows(lines, start, delimiter)
    line, header = next(rows)
    columns = _columns(line, header)
    named = max(n for n, name in enumerate(header, 1) if name)
    for line, cells in rows:
        if not any(cells) or _names(cells) == _names(header):
            continue
        if len(cells) < named or any(cells[named:]):
            raise _LineError(
                line,
                f"it has {len(cells)} fields, but the header has {named}. "
                f"Give every field, and put quotes around one that holds {delimiter!r}.",
            )
        yield line, {name: cells[n] for name, n in columns.items()}


def _find_header(lines: Sequence[str]) -> tuple[int, str]:
    """A title or Excel's `sep=` line may come before it."""
    for index, line in enumerate(lines):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if set(_NEEDED) <= set(_names(cells)):
                return index, delimiter
    first = next(n for n, line in enumerate(lines, 1) if line.strip())
    raise _LineError(first, "no header names the columns question and answer. Add one.")


def _rows(lines: Sequence[str], start: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    ended = (f"{line.rstrip(' ')}\n" for line in lines[start:])
    reader = csv.reader(ended, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = start + 1
    try:
        for cells in reader:
            yield line, [cell.strip() for cell in cells]
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise _LineError(
            line, f'its quotes do not pair up ({error}). Write a quote inside a field as "".'
        ) from None


def _names(cells: Iterable[str]) -> list[str]:
    return [cell.strip().casefold() for cell in cells]


def _columns(line: int, header: Sequence[str]) -> dict[str, int]:
    names = _names(header)
    if repeated := [name for name in _FIELDS if names.count(name) > 1]:
        raise _LineError(line, f"{repeated[0]} is given twice. Keep one.")
    # Asking without the document would look like a model that recalls nothing.
    others = [name for name in names if name in ("context", "passage", "text", "doc", "documents")]
    if others and "document" not in names:
        raise _LineError(line, f"{others[0]} would not be sent. Name it document, or remove it.")
    return {name: names.index(name) for name in _FIELDS if name in names}
