"""Checksums, which detect damage, and digests, which identify content. Both are stored, so neither may change."""

import hashlib
import zlib
from pathlib import Path
from typing import IO


def short_digest(content: bytes) -> str:
    """Return the first 16 hexadecimal digits of a SHA-256.

    Args:
        content: What to identify.
    """
    return hashlib.sha256(content).hexdigest()[:16]


def checksum(file: Path) -> int:
    """Return a file's CRC-32."""
    with file.open("rb") as stream:
        return stream_checksum(stream)


def stream_checksum(stream: IO[bytes]) -> int:
    """Return the CRC-32 of the rest of an open file."""
    total = 0
    while block := stream.read(2**22):
        total = zlib.crc32(block, total)
    return total
