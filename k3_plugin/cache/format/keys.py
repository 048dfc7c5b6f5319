"""Computes keys. A key covers a prefix's tokens, and all else that decides its cached values.

Changing anything here orphans what users have stored. tests/cache/test_format.py pins it.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from blake3 import blake3

from k3_plugin.cache.format.arrays import PAGE_TOKENS, Layout

Key = bytes
# The key of each page of a prompt, from the first. The snapshot after a page has that page's key.
Chain = Sequence[Key]


def extend_page_hashes(
    hashes: list[bytes],
    tokens: Sequence[int],
    salt: str | None = None,
    extras: Mapping[int, bytes] | None = None,
) -> list[bytes]:
    """Append the hashes of the whole pages of `tokens` that `hashes` lacks, and return it.

    With no extras this is SGLang's own chain, since its storage backends see no tokens.
    `extras` holds whatever else a page depends on, such as an image, by page.
    """
    previous = hashes[-1] if hashes else _salted_root(salt)
    for page in range(len(hashes), len(tokens) // PAGE_TOKENS):
        previous = hash_page(previous, tokens[page * PAGE_TOKENS : (page + 1) * PAGE_TOKENS])
        if extras and page in extras:
            mixed = blake3(previous + extras[page], derive_key_context="k3-cache 1 extra")
            previous = mixed.digest()
        hashes.append(previous)
    return hashes


def following_tokens(tokens: Sequence[int], page: int, lookahead: int) -> bytes:
    """Return a page's extra for a draft whose cache also depends on the next `lookahead` tokens."""
    end = (page + 1) * PAGE_TOKENS
    return str(list(tokens[end : end + lookahead])).encode()


def hash_page(previous: bytes, tokens: Sequence[int]) -> bytes:
    return hashlib.sha256(previous + np.array(tokens).astype("<u4").tobytes()).digest()


def _salted_root(salt: str | None) -> bytes:
    if not salt:
        return b""
    text = salt.encode(errors="surrogatepass")
    prefix = b"sglang-cache-namespace-v1\0\1" + len(text).to_bytes(8, "little")
    return hashlib.sha256(prefix + text).digest()


def secret_key(secret: str | None) -> bytes:
    """Derive the key for keyed hashes. With no secret it is public, so they are plain checksums."""
    text = (secret or "").encode(errors="surrogateescape")
    return blake3(text, derive_key_context="k3-cache 1 secret").digest()


class Identity(NamedTuple):
    """What decides a model's numbers. Engines share records if this and their layout are equal."""

    weights: str  # the checkpoint's fingerprint
    config: Mapping[str, Any]  # each setting that changes the numbers
    dtype: str  # of the activations

    def to_json(self, layout: Layout) -> str:
        facts = {**self._asdict(), "layout": layout.key_facts()}
        return json.dumps(facts, sort_keys=True, separators=(",", ":"))


def page_keys(hashes: Sequence[bytes], identity_json: str, secret: str | None) -> list[Key]:
    namespace = blake3(b"k3-cache 1 " + identity_json.encode(), key=secret_key(secret)).digest()
    return [blake3(page_hash, key=namespace).digest() for page_hash in hashes]
