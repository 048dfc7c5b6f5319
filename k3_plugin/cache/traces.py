"""Reads request traces: JSON Lines, plain or gzipped, in either of two public forms.

- A request a line: `timestamp` in ms, `input_length`, and `hash_ids` of 512-token blocks.
- A conversation a line: `block_size`, and `requests` with `t` in seconds, `in` and `hash_ids`.
"""

import gzip
import json
import random
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from blake3 import blake3

from k3_plugin.cache.simulate import Request
from k3_plugin.errors import K3Error

PAGE_TOKENS = 512
_START_WITHIN_SECONDS = 3600


def read_trace(path: Path, seed: int = 0) -> list[Request]:
    """In order of arrival. Conversations have no common clock, so each starts at a random time."""
    rng, timed = random.Random(seed), []
    for number, line in _lines(path):
        try:
            timed += list(_requests(json.loads(line), number, rng))
        except KeyError as error:
            raise K3Error(f"{path}, line {number}: the field {error} is missing.") from None
        except (TypeError, ValueError, AttributeError) as error:
            raise K3Error(
                f"{path}, line {number} is not a request or a conversation: {error}"
            ) from None
    if not timed:
        raise K3Error(f"{path} holds no requests.")
    return [request for _, request in sorted(timed, key=lambda pair: pair[0])]


def _lines(path: Path) -> list[tuple[int, str]]:
    try:
        data = path.read_bytes()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
        text = data.decode(json.detect_encoding(data))
    except (OSError, EOFError, zlib.error, UnicodeDecodeError) as error:
        raise K3Error(f"{path} cannot be read: {error}") from None
    return [(n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip()]


def _requests(line: Any, number: int, rng: random.Random) -> Iterator[tuple[float, Request]]:
    if "requests" not in line:
        yield (
            float(line["timestamp"]) / 1000,
            _request(line["input_length"], line["hash_ids"], PAGE_TOKENS, ""),
        )
        return
    start = rng.uniform(0, _START_WITHIN_SECONDS)
    scope = "" if line.get("hash_id_scope") == "global" else str(number)
    for entry in line["requests"]:
        if "requests" not in entry:  # else a sub-agent's own conversation, which is left out
            yield (
                start + float(entry["t"]),
                _request(entry["in"], entry["hash_ids"], line["block_size"], scope),
            )


def _request(tokens: Any, blocks: Any, block_size: Any, scope: str) -> Request:
    if type(tokens) is not int or tokens < 0 or not isinstance(blocks, list):
        raise ValueError("its length must be a whole number, and its hash_ids a list")
    if type(block_size) is not int or block_size < 1 or PAGE_TOKENS % block_size:
        raise ValueError(f"its block_size must divide {PAGE_TOKENS}")
    step = PAGE_TOKENS // block_size
    prefix, chain = blake3(scope.encode()), []
    for page in range(min((tokens - 1) // PAGE_TOKENS, len(blocks) // step)):
        chain.append(
            prefix.update(repr(blocks[page * step : (page + 1) * step]).encode()).digest(12)
        )
    return Request(tokens, chain)
