"""SGLang compiles its page hash on first use, which takes a minute and needs OpenSSL's headers."""

import hashlib
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

from sglang.srt.multimodal.cache.prefix_identity import MediaPrefixIdentity

from k3_plugin.cache.api import hash_page
from k3_plugin.hosts.reach import patches

Boundaries = Sequence[tuple[int, bytes]]  # where each image starts, and a hash of all so far


@patches("sglang.srt.mem_cache.cpp_utils.native_hash:_load_native_hash_module")
def hash_in_python(load: Any) -> Any:
    """Hashes pages of plain tokens in Python. Anything else still goes to SGLang's extension."""

    def get_hash(raw: Any, count: int, width: int, bigram: bool, prior: Any, page: int) -> Any:
        if width != 1 or not page:
            return load().get_hash(raw, count, width, bigram, prior, page)
        return list(page_hashes(raw[:count], (), prior, page))

    def media_hash(raw: Any, count: int, bigram: bool, images: Any, prior: Any, page: int) -> Any:
        if bigram or not page:
            return load().get_media_hash(raw, count, bigram, images, prior, page)
        return list(page_hashes(raw[:count], images, prior, page))

    return lambda: SimpleNamespace(get_hash=get_hash, get_media_hash=media_hash)


def page_hashes(
    tokens: Sequence[int], images: Boundaries, prior: bytes | None, page_size: int
) -> Iterator[str]:
    """Yields the hashes that SGLang would. Each token from an image on adds that image's hash."""
    identities, digest = MediaPrefixIdentity(tuple(images)), prior or b""
    for start in range(0, len(tokens), page_size):
        page = tokens[start : start + page_size]
        if max(page) < 2**32 and not identities.at(start + len(page) - 1):
            digest = hash_page(digest, page)
        else:
            wide = hashlib.sha256(digest + b"\xff")
            for position, token in enumerate(page, start):
                wide.update(token.to_bytes(8, "little"))
                if identity := identities.at(position):
                    wide.update(b"\xff" * 8 + identity)
            digest = wide.digest()
        yield digest.hex()
