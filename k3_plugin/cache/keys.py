"""A key names a token prefix, under everything else that decides its cache's contents.

Changing anything here orphans what users have stored. tests/cache/test_format.py pins it.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from blake3 import blake3

from k3_plugin.cache.pieces import PAGE_TOKENS, Layout

Key = bytes
# The key of each page of a prompt, from the first. The snapshot after a page has that page's key.
Chain = Sequence[Key]


def extend_page_hashes(
    hashes: list[bytes],
    tokens: Sequence[int],
    salt: str | None = None,
    extras: Mapping[int, bytes] | None = None,
) -> None:
    """Add the hashes of the whole pages of `tokens` that `hashes` does not have yet.

    With no extras this is SGLang's own chain, since its storage backends see no tokens.
    `extras` holds whatever else a page depends on, such as an image, by page.
    """
    previous = hashes[-1] if hashes else _salted_root(salt)
    for page in range(len(hashes), len(tokens) // PAGE_TOKENS):
        previous = _hash_page(previous, tokens[page * PAGE_TOKENS : (page + 1) * PAGE_TOKENS])
        if extras and page in extras:
            previous = blake3(
                previous + extras[page], derive_key_context="k3-cache 1 extra"
            ).digest()
        hashes.append(previous)


def chained_hashes(previous: bytes, tokens: Sequence[int], page_size: int) -> Iterator[bytes]:
    """As SGLang takes them: from any earlier hash, and with a last page that may be short."""
    for start in range(0, len(tokens), page_size):
        yield (previous := _hash_page(previous, tokens[start : start + page_size]))


def _hash_page(previous: bytes, tokens: Sequence[int]) -> bytes:
    return hashlib.sha256(previous + np.array(tokens).astype("<u4").tobytes()).digest()


def _salted_root(salt: str | None) -> bytes:
    if not salt:
        return b""
    text = salt.encode(errors="surrogatepass")
    return hashlib.sha256(
        b"sglang-cache-namespace-v1\0\1" + len(text).to_bytes(8, "little") + text
    ).digest()


def secret_key(secret: str | None) -> bytes:
    """With no secret this is a public constant, and a keyed hash is a plain checksum."""
    return blake3(
        (secret or "").encode(errors="surrogateescape"), derive_key_context="k3-cache 1 secret"
    ).digest()


@dataclass(frozen=True)
class Identity:
    """Two engines share records only if these are all equal."""

    weights: str
    config: Mapping[str, Any]
    dtype: str
    layout: Layout

    def to_json(self) -> str:
        return json.dumps(asdict(self), sort_keys=True, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> "Identity":
        fields = json.loads(text)
        return cls(**fields | {"layout": Layout(**fields["layout"])})

    def keys(self, hashes: Sequence[bytes], secret: str | None = None) -> list[Key]:
        namespace = blake3(
            b"k3-cache 1 " + self.to_json().encode(), key=secret_key(secret)
        ).digest()
        return [blake3(page_hash, key=namespace).digest() for page_hash in hashes]
