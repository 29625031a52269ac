"""Hashes API keys. A key leaves the process that read it only as a digest."""

import hashlib
from collections.abc import Iterable


def digest(key: bytes) -> str:
    """Hash one key, without the whitespace around it.

    `echo KEY | base64` adds a newline, which a caller could not send in an HTTP header.
    """
    return hashlib.sha256(b"batchyard key:" + key.strip()).hexdigest()


def digests(values: Iterable[bytes]) -> tuple[str, ...]:
    """Hash the values of a Secret. Blank values are skipped, or an empty header would count as a key."""
    return tuple(sorted({digest(value) for value in values if value.strip()}))
