"""Format 1 of a record: a fixed header, a checksum, and raw little-endian arrays."""

import hmac
import math
import struct
from typing import NamedTuple

import numpy as np
from blake3 import blake3

from k3_plugin.cache.keys import Key, secret_key
from k3_plugin.cache.metrics import CacheFault
from k3_plugin.cache.pieces import ITEM_BYTES, Kind, Layout, Piece

MAGIC, VERSION = b"K3CACHE\0", 1
NO_PARENT = bytes(32)

_FIELDS = struct.Struct("<8sHH4HIQ32s32s8s24x")
_SECRET_ID = slice(96, 104)
_CHECKSUM_BYTES = 32
HEADER_BYTES = _FIELDS.size + _CHECKSUM_BYTES
# A value is NaN or infinite exactly when all of its exponent bits are set.
_EXPONENT_BITS = {"float32": 0x7F80_0000, "bfloat16": 0x7F80, "float16": 0x7C00}

Record = np.ndarray  # uint8, header included


class Header(NamedTuple):
    key: Key
    parent: Key  # the page before, so that an index can be rebuilt from records alone
    depth: int  # pages from the start of the prompt, this one included
    piece: Piece


class Sealer:
    """With a secret, the checksum is a MAC, so only its holders can make records that we accept."""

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

    def check(self, record: Record, key: Key, piece: Piece) -> None:
        """Raises unless this is the whole, unchanged record that was asked for."""
        header, size, secret_id = parse_header(record[:HEADER_BYTES].tobytes())
        if len(record) != HEADER_BYTES + size:
            raise CacheFault("corrupt", f"{len(record)} bytes, not {HEADER_BYTES + size}")
        # Taken as if the id were ours, so that damage to the id is not taken for another secret.
        matches = hmac.compare_digest(
            self._checksum(record), record[_FIELDS.size : HEADER_BYTES].tobytes()
        )
        if secret_id != self.secret_id and not matches:
            raise CacheFault("unauthenticated", "it was written with another K3_CACHE_SECRET")
        if secret_id != self.secret_id or not matches:
            raise CacheFault("corrupt", "its checksum does not match")
        if (header.key, header.piece) != (key, piece):
            raise CacheFault("corrupt", "it holds another record")

    def _checksum(self, record: Record) -> bytes:
        fields = bytearray(record.data[: _FIELDS.size])
        fields[_SECRET_ID] = self.secret_id
        checksum = blake3(fields, key=self._key)
        return checksum.update(record.data[HEADER_BYTES:]).digest()


def parse_header(data: bytes) -> tuple[Header, int, bytes]:
    """The header, the payload's size and the secret's id, none of them verified yet."""
    if len(data) < HEADER_BYTES:
        raise CacheFault("corrupt", f"it is cut off after {len(data)} bytes")
    magic, version, kind, *edges, depth, size, key, parent, secret_id = _FIELDS.unpack_from(data)
    if magic != MAGIC or kind not in (Kind.PAGE, Kind.STATE) or depth < 1:
        raise CacheFault("corrupt", "its header is damaged")
    if version != VERSION:
        raise CacheFault("corrupt", f"it claims format {version}")
    piece = Piece(Kind(kind), range(*edges[:2]), range(*edges[2:]))
    return Header(key, parent, depth, piece), size, secret_id


def payload_arrays(record: Record, layout: Layout, piece: Piece) -> list[np.ndarray]:
    """Views of the payload as integers of the right width, since NumPy has no bf16."""
    if len(record) != HEADER_BYTES + layout.payload_bytes(piece):
        raise CacheFault("corrupt", "its size does not fit the model")
    arrays, offset = [], HEADER_BYTES
    for shape, dtype in layout.arrays(piece):
        end = offset + math.prod(shape) * ITEM_BYTES[dtype]
        arrays.append(record[offset:end].view(f"<i{ITEM_BYTES[dtype]}").reshape(shape))
        offset = end
    return arrays


def is_finite(record: Record, layout: Layout, piece: Piece) -> bool:
    pairs = zip(payload_arrays(record, layout, piece), layout.arrays(piece), strict=True)
    return all(
        (array & _EXPONENT_BITS[dtype]).max() != _EXPONENT_BITS[dtype]
        for array, (_, dtype) in pairs
    )
