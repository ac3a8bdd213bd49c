"""The CRC-32 in front of every stored row and frame."""

import zlib

CHECKSUM_BYTES = 4


class CorruptDataError(Exception):
    """Stored data is not what was written."""


def add_checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(CHECKSUM_BYTES) + data


def verify_checksum(blob: bytes) -> memoryview:
    """Return `blob` without its checksum, or raise CorruptDataError."""
    data = memoryview(blob)[CHECKSUM_BYTES:]
    if len(data) == 0 or zlib.crc32(data).to_bytes(CHECKSUM_BYTES) != blob[:CHECKSUM_BYTES]:
        raise CorruptDataError("a checksum does not match")
    return data
