"""Reads a user's own questions from CSV, JSON Lines or a JSON array."""

import csv
import io
import json
from collections.abc import Iterable, Iterator
from itertools import product
from pathlib import Path
from typing import Any

from k3_plugin.cli.eval_recall.conversation import Conversation, Question, depth_of
from k3_plugin.errors import K3Error

_REQUIRED, _FIELDS = ("question", "answer"), ("question", "answer", "document")
# Asking without the document would look like a model that recalls nothing, so these are refused.
_MISNAMED_DOCUMENT = ("context", "passage", "text", "doc", "documents")

Records = Iterator[tuple[str, dict[str, Any]]]  # each with its place, as in "file, line 3"


def read_questions(path: Path, turns: int) -> list[Conversation]:
    """Groups the file's questions by document, into conversations of up to `turns` questions."""
    data = path.read_bytes()
    try:
        text = io.StringIO(data.decode(json.detect_encoding(data)), newline=None).read()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise K3Error(f"{path}, line {line}: it is not UTF-8. Save the file as UTF-8.") from None

    by_document: dict[str, list[Question]] = {}
    is_csv = text.lstrip()[:1] not in ("{", "[", "") and path.suffix.lower() != ".jsonl"
    for place, record in _csv_records(path, text) if is_csv else _json_records(path, text):
        question, answer, document = (_text(place, name, record.get(name)) for name in _FIELDS)
        depth = depth_of(answer, document)
        by_document.setdefault(document, []).append(Question(question, answer, depth))
    if not by_document:
        raise K3Error(f"{path} holds no questions.")
    return [
        Conversation(document, questions[start : start + size])
        for document, questions in by_document.items()
        for size in [turns if document else 1]
        for start in range(0, len(questions), size)
    ]


def _text(place: str, name: str, value: object) -> str:
    if not isinstance(value, str | None):
        raise K3Error(f"{place}: its {name} must be text or a number.")
    if not (text := (value or "").strip()) and name in _REQUIRED:
        raise K3Error(f"{place}: it has no {name}. Give one, or remove the entry.")
    if any("\ud800" <= character <= "\udfff" for character in set(text)):
        raise K3Error(f"{place}: its {name} holds half of a surrogate pair.")
    return text


def _json_records(path: Path, text: str) -> Records:
    def parse(source: str, first_line: int) -> Any:
        try:  # Numbers stay as they were written, and a repeated key stays visible.
            return json.loads(source, parse_int=str, parse_float=str, object_pairs_hook=tuple)
        except (ValueError, RecursionError) as error:
            line, cause = first_line + getattr(error, "lineno", 1) - 1, getattr(error, "msg", error)
            remedy = "Give one array of objects, or one object on each line."
            raise K3Error(f"{path}, line {line}: it is not JSON ({cause}). {remedy}") from None

    if text.lstrip().startswith("["):
        items = {f"{path}, item {n}": item for n, item in enumerate(parse(text, 1), 1)}
    else:
        lines = enumerate(text.split("\n"), 1)
        items = {f"{path}, line {n}": parse(line, n) for n, line in lines if line.strip()}
    for place, pairs in items.items():
        if not isinstance(pairs, tuple):
            raise K3Error(f'{place}: it must be one object, as {{"question": …, "answer": …}}.')
        names = _checked_names(place, (name for name, _ in pairs))
        yield place, {name: value for name, (_, value) in zip(names, pairs, strict=True)}


def _csv_records(path: Path, text: str) -> Records:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # a document is one field
    lines = [f"{line.rstrip(' ')}\n" for line in text.split("\n")]
    start, delimiter = _find_header(path, lines)
    rows = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    place = f"{path}, line {start + 1}"
    try:
        header = _checked_names(place, next(rows))
        width = max(n for n, name in enumerate(header, 1) if name)
        place = f"{path}, line {start + rows.line_num + 1}"
        for row in rows:
            if any(cells := _folded(row)) and cells != header:
                if len(cells) < width or any(cells[width:]):
                    raise K3Error(
                        f"{place}: it has {len(cells)} fields, but the header has {width}. "
                        f"Give every field, and put quotes around one that holds {delimiter!r}."
                    )
                yield place, dict(zip(header, row, strict=False))
            place = f"{path}, line {start + rows.line_num + 1}"  # a row may span several lines
    except csv.Error as error:
        remedy = 'Write a quote inside a field as "".'
        raise K3Error(f"{place}: its quotes do not pair up ({error}). {remedy}") from None


def _find_header(path: Path, lines: list[str]) -> tuple[int, str]:
    """Returns the header's index and delimiter. A title or Excel's `sep=` may come before it."""
    for (index, line), delimiter in product(enumerate(lines), ",;\t|"):
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        if set(_REQUIRED) <= set(_folded(cells)):
            return index, delimiter
    first = next(n for n, line in enumerate(lines, 1) if line.strip())
    problem = "no header names the columns question and answer, and JSON would start with { or ["
    raise K3Error(f"{path}, line {first}: {problem}.")


def _folded(cells: Iterable[str]) -> list[str]:
    return [cell.strip().casefold() for cell in cells]


def _checked_names(place: str, header: Iterable[str]) -> list[str]:
    names = _folded(header)
    if repeated := [name for name in _FIELDS if names.count(name) > 1]:
        raise K3Error(f"{place}: {repeated[0]} is given twice. Keep one.")
    if "document" not in names and (others := [n for n in names if n in _MISNAMED_DOCUMENT]):
        raise K3Error(f"{place}: {others[0]} would not be sent. Name it document, or remove it.")
    return names
