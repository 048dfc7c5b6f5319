"""Reads request traces: JSON Lines, plain or gzipped, with a request or a conversation a line."""

import gzip
import json
import random
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from blake3 import blake3
from msgspec import Meta, Struct, convert

from k3_plugin.cache.admin.simulate import Request
from k3_plugin.errors import K3Error

PAGE_TOKENS = 512
_START_WITHIN_SECONDS = 3600


class _Request(Struct):
    timestamp: float | str | bool  # milliseconds, as anything that `float` takes
    input_length: Annotated[int, Meta(ge=0)]
    hash_ids: list[Any]  # one for each 512 tokens


class _Turn(Struct, rename={"input_length": "in"}):
    t: float | str | bool  # seconds from its conversation's start
    input_length: Annotated[int, Meta(ge=0)]
    hash_ids: list[Any]
    block_size: Annotated[int, Meta(ge=1)]  # its conversation's


def read_trace(path: Path, seed: int = 0) -> list[Request]:
    """Return the requests in order of arrival. Each conversation starts at a random time."""
    try:
        data = path.read_bytes()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
        text = data.decode(json.detect_encoding(data))
    except (OSError, EOFError, zlib.error, UnicodeDecodeError) as error:
        raise K3Error(f"{path} cannot be read: {error}") from None
    rng, timed = random.Random(seed), list[tuple[float, Request]]()
    for number, line in enumerate(text.split("\n"), 1):
        try:  # `json` parses, since msgspec refuses the NaN that Python writes in unused fields
            timed += _requests(json.loads(line), number, rng) if line.strip() else ()
        except (TypeError, ValueError) as error:
            problem = f"{path}, line {number} is not a request or a conversation"
            raise K3Error(f"{problem}: {error}") from None
    if not timed:
        raise K3Error(f"{path} holds no requests.")
    return [request for _, request in sorted(timed, key=lambda pair: pair[0])]


def _requests(line: Any, number: int, rng: random.Random) -> Iterator[tuple[float, Request]]:
    if "requests" not in convert(line, dict):
        request = convert(line, _Request)
        yield float(request.timestamp) / 1000, _paged(request, PAGE_TOKENS, "")
        return
    start = rng.uniform(0, _START_WITHIN_SECONDS)
    scope = "" if line.get("hash_id_scope") == "global" else str(number)
    for entry in line["requests"]:
        if "requests" not in entry:  # else a sub-agent's own conversation, which is left out
            turn = convert({**entry, "block_size": line.get("block_size")}, _Turn)
            yield start + float(turn.t), _paged(turn, turn.block_size, scope)


def _paged(request: _Request | _Turn, block_size: int, scope: str) -> Request:
    if PAGE_TOKENS % block_size:
        raise ValueError(f"its block_size must divide {PAGE_TOKENS}")
    ids, step, prefix = request.hash_ids, PAGE_TOKENS // block_size, blake3(scope.encode())
    pages = min((request.input_length - 1) // PAGE_TOKENS, len(ids) // step)
    blocks = (repr(ids[page * step : (page + 1) * step]).encode() for page in range(pages))
    return Request(request.input_length, [prefix.update(block).digest(12) for block in blocks])
