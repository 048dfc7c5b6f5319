"""Writes and checks records. In format 1 that is a header, a checksum, and raw arrays."""

import hmac
import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from blake3 import blake3

from k3_plugin.cache.faults import CacheError, Fault
from k3_plugin.cache.format.arrays import ITEM_BYTES, Array, Layout
from k3_plugin.cache.format.keys import Chain, Key, secret_key
from k3_plugin.cache.format.regions import Kind, Region

MAGIC, VERSION = b"K3CACHE\0", 1
NO_PARENT = bytes(32)

_FIELDS = struct.Struct("<8sHH4HIQ32s32s8s24x")
_SECRET_ID = slice(96, 104)
_CHECKSUM_BYTES = 32
HEADER_BYTES = _FIELDS.size + _CHECKSUM_BYTES
# A value is NaN or infinite exactly when all of these bits are set. Raw bytes are not checked.
_NOT_FINITE = {
    "float32": 0x7F80_0000,
    "bfloat16": 0x7F80,
    "float16": 0x7C00,
    "float8_e4m3fn": 0x7F,
    "float8_e5m2": 0x7C,
}

Record = np.ndarray  # uint8, header included


class Header(NamedTuple):
    key: Key
    parent: Key  # the page before, so that an index can be rebuilt from records alone
    depth: int  # pages from the start of the prompt, this one included
    region: Region


def header_for(chain: Chain, depth: int, region: Region) -> Header:
    return Header(chain[depth - 1], chain[depth - 2] if depth > 1 else NO_PARENT, depth, region)


class Sealer:
    """Adds and checks headers. With a secret the checksum is a MAC, which others cannot forge."""

    def __init__(self, secret: str | None) -> None:
        self._key = secret_key(secret)
        self.secret_id = blake3(b"id", key=self._key).digest(8)

    def seal(self, record: Record, header: Header) -> None:
        key, parent, depth, (kind, layers, heads) = header
        edges = (layers.start, layers.stop, heads.start, heads.stop)
        size = len(record) - HEADER_BYTES
        _FIELDS.pack_into(
            record.data, 0, MAGIC, VERSION, kind, *edges, depth, size, key, parent, self.secret_id
        )
        record.data[_FIELDS.size : HEADER_BYTES] = self._checksum(record)

    def check(self, record: Record, key: Key, region: Region) -> None:
        """Raise unless this is the whole, unchanged record that was asked for."""
        header, size, secret_id = parse_header(record[:HEADER_BYTES].tobytes())
        if len(record) != HEADER_BYTES + size:
            raise CacheError(Fault.CORRUPT, f"{len(record)} bytes, not {HEADER_BYTES + size}")
        # Taken as if the id were ours, so that damage to the id is not taken for another secret.
        stored = record[_FIELDS.size : HEADER_BYTES].tobytes()
        matches = hmac.compare_digest(self._checksum(record), stored)
        if secret_id != self.secret_id and not matches:
            raise CacheError(Fault.UNAUTHENTICATED, "it was written with another K3_CACHE_SECRET")
        if secret_id != self.secret_id or not matches:
            raise CacheError(Fault.CORRUPT, "its checksum does not match")
        if (header.key, header.region) != (key, region):
            raise CacheError(Fault.CORRUPT, "it holds another record")

    def _checksum(self, record: Record) -> bytes:
        fields = bytearray(record.data[: _FIELDS.size])
        fields[_SECRET_ID] = self.secret_id
        return blake3(fields, key=self._key).update(record.data[HEADER_BYTES:]).digest()


def parse_header(data: bytes) -> tuple[Header, int, bytes]:
    """Return the header, the payload's size and the secret's id, none of them verified yet."""
    if len(data) < HEADER_BYTES:
        raise CacheError(Fault.CORRUPT, f"it is cut off after {len(data)} bytes")
    magic, version, kind, *edges, depth, size, key, parent, secret_id = _FIELDS.unpack_from(data)
    if magic != MAGIC or kind not in (Kind.PAGE, Kind.STATE) or depth < 1:
        raise CacheError(Fault.CORRUPT, "its header is damaged")
    if version != VERSION:
        raise CacheError(Fault.CORRUPT, f"it claims format {version}")
    region = Region(Kind(kind), range(*edges[:2]), range(*edges[2:]))
    return Header(key, parent, depth, region), size, secret_id


def record_bytes(layout: Layout, region: Region) -> int:
    return HEADER_BYTES + layout.payload_bytes(region)


def payload_offsets(layout: Layout, region: Region) -> Iterator[tuple[Array, range]]:
    """Yield each array of a record, with the offset at which each of its cells starts."""
    end = HEADER_BYTES
    for array in layout.arrays_in(region):
        start, end = end, end + region.cells * array.head_bytes
        yield array, range(start, end, array.head_bytes)


def payload_arrays(record: Record, layout: Layout, region: Region) -> list[np.ndarray]:
    """View each array of a record as integers of shape [layers, heads, ...]."""
    if len(record) != record_bytes(layout, region):
        raise CacheError(Fault.CORRUPT, "its size does not fit the model")
    views = []
    for array, offsets in payload_offsets(layout, region):
        values = record[offsets.start : offsets.stop].view(f"<i{ITEM_BYTES[array.dtype]}")
        views.append(values.reshape(len(region.layers), len(region.heads), *array.head_shape))
    return views


def is_finite(record: Record, layout: Layout, region: Region) -> bool:
    masks = [_NOT_FINITE.get(array.dtype) for array in layout.arrays_in(region)]
    pairs = zip(payload_arrays(record, layout, region), masks, strict=True)
    return all((values & mask).max() != mask for values, mask in pairs if mask)
