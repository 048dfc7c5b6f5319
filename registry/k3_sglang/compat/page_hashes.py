"""SGLang compiles its page hash on first use, which takes a minute and needs OpenSSL's headers."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from sglang.srt.mem_cache.cpp_utils import native_hash
from sglang.srt.multimodal.cache.prefix_identity import MediaPrefixIdentity

from k3_plugin.cache.keys import chained_hashes
from k3_sglang.compat.hooks import replace

Boundaries = Sequence[tuple[int, bytes]]  # where each image starts, and a hash of all so far


def hash_in_python() -> None:
    load = native_hash._load_native_hash_module

    class Hashes:
        @staticmethod
        def get_hash(
            raw: Sequence[int],
            count: int,
            width: int,
            bigram: bool,
            prior: bytes | None,
            page: int | None,
        ) -> Any:
            if width != 1 or not page:
                return load().get_hash(raw, count, width, bigram, prior, page)
            return list(page_hashes(raw[:count], (), prior, page))

        @staticmethod
        def get_media_hash(
            raw: Sequence[int],
            count: int,
            bigram: bool,
            images: Boundaries,
            prior: bytes | None,
            page: int | None,
        ) -> Any:
            if bigram or not page:
                return load().get_media_hash(raw, count, bigram, images, prior, page)
            return list(page_hashes(raw[:count], images, prior, page))

    replace(native_hash, "_load_native_hash_module", lambda: Hashes)


def page_hashes(
    tokens: Sequence[int], images: Boundaries, prior: bytes | None, page_size: int
) -> Iterator[str]:
    """Text alone has SGLang's own hashes. A chain is the same wherever it is cut and resumed."""
    identities, digest = MediaPrefixIdentity(tuple(images)), prior or b""
    for start in range(0, len(tokens), page_size):
        page = tokens[start : start + page_size]
        seen = identities.slice(start, start + len(page)).boundaries
        # An image's tokens are pieces of its hash, too wide for the text's chain.
        if seen or max(page) >= 2**32:
            named = b"".join(at.to_bytes(4, "little") + identity for at, identity in seen)
            wide = np.array(page, "<u8").tobytes()
            digest = hashlib.sha256(digest + b"\xfe" + wide + named).digest()
        else:
            (digest,) = chained_hashes(digest, page, page_size)
        yield digest.hex()
