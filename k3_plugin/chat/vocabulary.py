"""Turns text into K3's token ids, and back.

The vocabulary is a byte-level BPE. Its ordinary tokens are in `tiktoken.model`. The 256 ids after
them are for markers, the special tokens such as `<|open|>` that give a chat its structure.
"""

import base64
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import tiktoken

from k3_plugin.chat.segments import CLOSE, END_OF_MESSAGE, OPEN, SEP, Segment
from k3_plugin.checkpoint.folder import read_json
from k3_plugin.errors import K3Error, RequestError

RANKS_FILE, SETTINGS_FILE = "tiktoken.model", "tokenizer_config.json"
MARKER_IDS = 256
K3_MARKERS = (OPEN, CLOSE, SEP, END_OF_MESSAGE)
KIMI_LINEAR_END = "<|im_end|>"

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

# tiktoken overflows its stack on long input, so Moonshot's code tokenises a long text in pieces,
# and also cuts any long run of spaces or of non-spaces. Cutting elsewhere would give other ids.
_LONGEST_TEXT, _LONGEST_RUN = 400_000, 25_000
_LONG_RUN = re.compile(rf"(?<!\s)\s{{{_LONGEST_RUN + 1},}}|(?<!\S)\S{{{_LONGEST_RUN + 1},}}")
_ONE_RUN = re.compile(r"\s+|\S+")


class TokenLimit(NamedTuple):
    """The most tokens that a host can use, so that the rest of a long prompt need not be read."""

    tokens: int
    # Which tokens the host keeps when it truncates. None if it would refuse the prompt.
    keep: Literal["first", "last"] | None = None


class Vocabulary:
    def __init__(
        self,
        ranks: Mapping[bytes, int],
        markers: Mapping[int, str],
        required: Sequence[str] = K3_MARKERS,
    ) -> None:
        ids = range(len(ranks), len(ranks) + MARKER_IDS)
        self.marker_ids = {markers.get(id_, f"<|reserved_token_{id_}|>"): id_ for id_ in ids}
        if lost := [m for m in required if m not in self.marker_ids]:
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
        # For each pair of bytes, whether no token holds it. UTF-8 never uses the byte 0xff.
        self._splits = np.ones(2**16, bool)
        spellings = b"\xff".join([*ranks, *map(str.encode, self.marker_ids)])
        self._splits[_byte_pairs(spellings)] = False

    @classmethod
    def load(cls, folder: Path, required: Sequence[str] = K3_MARKERS) -> "Vocabulary":
        markers = _read_markers(folder)
        return cls(read_ranks(folder / RANKS_FILE), markers, required)

    def __len__(self) -> int:
        return self.encoding.n_vocab

    def encode(
        self, text: str, markers: bool = False, limit: TokenLimit | None = None
    ) -> list[int]:
        """Tokenises text. Only with `markers` does a marker's spelling give the marker's id."""
        return self.encode_segments([Segment(text, markers)], limit)

    def encode_segments(
        self, segments: Iterable[Segment], limit: TokenLimit | None = None
    ) -> list[int]:
        """Tokenises each segment alone, and stops early in a prompt that is far past `limit`.

        It then refuses the prompt, or returns more than `limit.tokens` ids from the end that the
        host keeps. A prompt that is only a little too long is read whole, so that the host can
        tell the client its exact length.
        """
        segments = list(segments)
        pieces = (Segment(piece, marker) for text, marker in segments for piece in _pieces(text))
        backwards = limit is not None and limit.keep == "last"
        length = sum(len(segment.text) for segment in segments)
        if limit and not limit.keep and length > limit.tokens:
            self._refuse_by_estimate("".join(segment.text for segment in segments), limit)
        # One character repeated is the slowest text to tokenise, but its pieces are all alike.
        encode = lru_cache(maxsize=1)(self._encode_piece)
        runs: list[list[int]] = []
        read = count = 0
        for piece in reversed(list(pieces)) if backwards else pieces:
            if limit and count > limit.tokens and length - read > _LONGEST_TEXT:
                if limit.keep:
                    break
                raise _too_long(limit, length, read, count)
            runs.append(encode(piece))
            read, count = read + len(piece.text), count + len(runs[-1])
        return list(chain.from_iterable(reversed(runs) if backwards else runs))

    def _refuse_by_estimate(self, text: str, limit: TokenLimit) -> None:
        """Refuses a long text by a lower bound on its tokens, which is far cheaper than their ids.

        A token must end between two bytes that no token holds, such as a letter and then a space.
        """
        count = 0
        for read in range(_LONGEST_TEXT, len(text) - _LONGEST_TEXT, _LONGEST_TEXT):
            pairs = _byte_pairs(text[read - _LONGEST_TEXT : read].encode(errors="ignore"))
            count += int(np.count_nonzero(self._splits.take(pairs)))
            if count > limit.tokens:
                raise _too_long(limit, len(text), read, count)
            if count / read * len(text) < limit.tokens:
                return  # at this rate the bound will not pass the limit

    def _encode_piece(self, piece: Segment) -> list[int]:
        if not piece.is_marker:
            return self.encoding.encode_ordinary(piece.text)
        if piece.text in self.marker_ids:
            return [self.marker_ids[piece.text]]
        return self.encoding.encode(piece.text, allowed_special="all")

    def decode(self, ids: Sequence[int]) -> str:
        try:
            return self.encoding.decode(ids)
        except (KeyError, OverflowError, TypeError):
            strays = (id_ for id_ in ids if isinstance(id_, float) or id_ not in range(len(self)))
            stray = next(strays)
            raise RequestError(f"Token id {stray} is not from 0 to {len(self) - 1}.") from None


def holds_vocabulary(folder: Path) -> bool:
    return (folder / RANKS_FILE).exists()


def holds_kimi_linear_vocabulary(folder: Path) -> bool:
    try:
        return holds_vocabulary(folder) and KIMI_LINEAR_END in _read_markers(folder).values()
    except K3Error:  # some other tokenizer, which the host may know
        return False


def _read_markers(folder: Path) -> dict[int, str]:
    try:
        added = read_json(folder / SETTINGS_FILE)["added_tokens_decoder"]
        return {int(id_): str(token["content"]) for id_, token in added.items()}
    except (AttributeError, KeyError, TypeError, ValueError):
        raise K3Error(
            f"{folder / SETTINGS_FILE} has no usable added_tokens_decoder. Download it again."
        ) from None


def read_ranks(path: Path) -> dict[bytes, int]:
    """Reads the bytes and id of each ordinary token.

    tiktoken's own reader caches by path, so it would not notice that a file was replaced.
    """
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


def _byte_pairs(data: bytes) -> np.ndarray:
    values = np.frombuffer(data, np.uint8).astype(np.uint16)
    return values[:-1] << 8 | values[1:]


def _too_long(limit: TokenLimit, length: int, read: int, count: int) -> RequestError:
    # Clients look for OpenAI's first sentence, to know that they must shorten a chat.
    return RequestError(
        f"This model's maximum context length is {limit.tokens} tokens. The prompt has {length:,} "
        f"characters, and the first {read:,} of them make at least {count:,} tokens. Shorten it."
    )


def _pieces(text: str) -> Iterator[str]:
    for offset in range(0, len(text), _LONGEST_TEXT):
        window, start = text[offset : offset + _LONGEST_TEXT], 0
        for run in _LONG_RUN.finditer(window) if _may_hold_long_run(window) else ():
            for cut in range(run.start() + _LONGEST_RUN, run.end(), _LONGEST_RUN):
                yield window[start:cut]
                start = cut
        yield window[start:]


def _may_hold_long_run(text: str) -> bool:
    """Rules out most text quickly: a long run fills at least one block of half its length."""
    block = _LONGEST_RUN // 2
    starts = range(0, len(text) - block + 1, block)
    return any(_ONE_RUN.fullmatch(text, start, start + block) for start in starts)
