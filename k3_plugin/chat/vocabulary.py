"""K3's byte-level BPE: the ranks in `tiktoken.model`, then 256 ids for markers."""

import base64
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import tiktoken

from k3_plugin.chat.segments import CLOSE, END_OF_MESSAGE, OPEN, SEP, Segment
from k3_plugin.checkpoint.folder import read_json
from k3_plugin.errors import K3Error, RequestError

RANKS_FILE, SETTINGS_FILE = "tiktoken.model", "tokenizer_config.json"
MARKER_IDS = 256

_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_WORDS = "|".join(
    rf"[^\r\n\p{{L}}\p{{N}}]?{letters}(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    for letters in (f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*")
)
# The vocabulary was learnt on text cut this way, and no merge crosses a cut.
SPLIT_PATTERN = (
    rf"\p{{Han}}+|{_WORDS}|\p{{N}}{{1,3}}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

# tiktoken overflows its stack on long input. Moonshot's code cuts at these lengths, which decides
# the ids at the cuts.
_LONGEST_TEXT, _LONGEST_RUN = 400_000, 25_000
_LONG_RUN = re.compile(rf"(?<!\s)\s{{{_LONGEST_RUN + 1},}}|(?<!\S)\S{{{_LONGEST_RUN + 1},}}")


class Vocabulary:
    def __init__(self, ranks: Mapping[bytes, int], markers: Mapping[int, str]) -> None:
        ids = range(len(ranks), len(ranks) + MARKER_IDS)
        self.marker_ids = {markers.get(id_, f"<|reserved_token_{id_}|>"): id_ for id_ in ids}
        if lost := [m for m in (OPEN, CLOSE, SEP, END_OF_MESSAGE) if m not in self.marker_ids]:
            raise K3Error(
                f"{SETTINGS_FILE} gives {lost[0]} no id from {ids[0]} to {ids[-1]}, just after the "
                f"{len(ranks):,} tokens in {RANKS_FILE}. Download both files again."
            )
        self.encoding = tiktoken.Encoding(
            "kimi-k3",
            pat_str=SPLIT_PATTERN,
            mergeable_ranks=dict(ranks),
            special_tokens=self.marker_ids,
        )

    @classmethod
    def load(cls, folder: Path) -> "Vocabulary":
        try:
            added = read_json(folder / SETTINGS_FILE)["added_tokens_decoder"]
            markers = {int(id_): str(token["content"]) for id_, token in added.items()}
        except (AttributeError, KeyError, TypeError, ValueError):
            raise K3Error(
                f"{folder / SETTINGS_FILE} has no usable added_tokens_decoder. Download it again."
            ) from None
        return cls(read_ranks(folder / RANKS_FILE), markers)

    def __len__(self) -> int:
        return self.encoding.n_vocab

    def encode(self, text: str, markers: bool = False) -> list[int]:
        """Only with `markers` can the spelling of a marker give its id."""
        ids: list[int] = []
        for piece in _pieces(text):
            if markers:
                ids += self.encoding.encode(piece, allowed_special="all")
            else:
                ids += self.encoding.encode_ordinary(piece)
        return ids

    def encode_segments(self, segments: Iterable[Segment]) -> list[int]:
        ids: list[int] = []
        for text, is_marker in segments:
            known = self.marker_ids.get(text) if is_marker else None
            ids += self.encode(text, is_marker) if known is None else [known]
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        try:
            return self.encoding.decode(ids)
        except (KeyError, OverflowError):
            stray = next(id_ for id_ in ids if not 0 <= id_ < len(self))
            raise RequestError(f"Token id {stray} is not from 0 to {len(self) - 1}.") from None


def holds_vocabulary(folder: Path) -> bool:
    return (folder / RANKS_FILE).exists()


def read_ranks(path: Path) -> dict[bytes, int]:
    """tiktoken's own reader caches by path, so it would miss a file that was replaced."""
    try:
        lines = path.read_bytes().removeprefix(b"\xef\xbb\xbf").splitlines()
    except OSError as error:
        raise K3Error(f"{path} cannot be read: {error.strerror}. Download it again.") from None
    ranks = {}
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                token, rank = line.split()
                ranks[base64.b64decode(token, validate=True)] = int(rank)
            except ValueError:
                raise K3Error(
                    f"Line {number} of {path} is not a base64 token and its rank. "
                    "Download it again; a clone needs Git LFS."
                ) from None
    every_byte = all(bytes([byte]) in ranks for byte in range(256))
    if not every_byte or sorted(ranks.values()) != list(range(len(ranks))):
        raise K3Error(f"{path} lacks some tokens, or repeats some. Download it again.")
    return ranks


def _pieces(text: str) -> Iterator[str]:
    for offset in range(0, len(text), _LONGEST_TEXT):
        window, start = text[offset : offset + _LONGEST_TEXT], 0
        for run in _LONG_RUN.finditer(window) if len(window) > _LONGEST_RUN else ():
            for cut in range(run.start() + _LONGEST_RUN, run.end(), _LONGEST_RUN):
                yield window[start:cut]
                start = cut
        yield window[start:]
