"""Learns a byte-level BPE vocabulary that tiktoken can use."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import pairwise

import regex  # type: ignore[import-untyped]

from k3_plugin.chat.vocabulary import SPLIT_PATTERN


def learn_ranks(texts: Iterable[str], size: int) -> dict[bytes, int]:
    """All 256 bytes, then the commonest pair of neighbours each time, up to `size` tokens."""
    split = regex.compile(SPLIT_PATTERN, regex.V1)
    counts: Counter[str] = Counter()
    for text, times in Counter(texts).items():
        for piece in split.findall(text):
            # Kept apart from 's and from a leading quote, a word is the same token everywhere.
            for part in regex.findall(r"'\w+| ?\w+|[^\w']+|'", piece):
                counts[part] += times
    words = [[bytes([byte]) for byte in word.encode()] for word in counts]
    weights = list(counts.values())

    pairs: Counter[tuple[bytes, bytes]] = Counter()
    holders = defaultdict(set)

    def tally(index: int, sign: int) -> None:
        for pair in pairwise(words[index]):
            pairs[pair] += sign * weights[index]
            holders[pair].add(index)
            if not pairs[pair]:
                del pairs[pair]

    for index in range(len(words)):
        tally(index, 1)
    ranks = {bytes([byte]): byte for byte in range(256)}
    while len(ranks) < size:
        best = max(pairs, key=pairs.__getitem__)
        ranks.setdefault(b"".join(best), len(ranks))
        for index in sorted(holders[best]):
            tally(index, -1)
            words[index] = _merged(words[index], best)
            tally(index, 1)
    return ranks


def _merged(word: list[bytes], pair: tuple[bytes, bytes]) -> list[bytes]:
    out: list[bytes] = []
    for token in word:
        if out and (out[-1], token) == pair:
            out[-1] += token
        else:
            out.append(token)
    return out
