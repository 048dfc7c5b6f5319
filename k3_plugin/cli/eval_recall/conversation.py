"""Describes the questions to ask, and finds an answer in a reply or a document."""

import re
import unicodedata
from typing import NamedTuple

DEPTHS = (0, 25, 50, 75, 100)  # per cent of the way through a document

# An answer may not start or end inside a word, or at the point of a decimal number.
_START = r"(?!(?<=[a-z0-9])[a-z0-9]|(?<=\d\.)\d)"
_END = r"(?!(?<=[a-z0-9])[a-z0-9]|(?<=\d)\.\d)"


class Question(NamedTuple):
    text: str
    answer: str
    depth: int | None  # None where the document does not hold the answer


class Conversation(NamedTuple):
    """A document and its questions, one a turn. The document is sent with the first."""

    document: str
    questions: list[Question]
    length: int | None = None  # the tokens that were aimed for


def position_of(answer: str, text: str) -> float | None:
    """Finds `answer` as whole words, from 0 (start) to 1 (end). 417 is not in 4170 or 417.5."""
    answer, text = _plain(answer).rstrip(".") or ".", _plain(text)
    found = re.search(_START + re.escape(answer) + _END, text)
    return None if found is None else found.start() / max(len(text) - len(answer), 1)


def depth_of(answer: str, document: str) -> int | None:
    if (position := position_of(answer, document)) is None:
        return None
    return min(DEPTHS, key=lambda depth: abs(depth - 100 * position))


def _plain(text: str) -> str:
    text = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    return re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", text.replace("’", "'"))
