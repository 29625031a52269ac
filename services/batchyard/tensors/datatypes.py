"""The Open Inference Protocol's tensor datatypes, as far as they can be handled without NumPy."""

import struct
from collections.abc import Iterable, Iterator

BYTES = "BYTES"
FORMATS = {
    "BOOL": "?",
    "UINT8": "B",
    "UINT16": "H",
    "UINT32": "I",
    "UINT64": "Q",
    "INT8": "b",
    "INT16": "h",
    "INT32": "i",
    "INT64": "q",
    "FP16": "e",
    "FP32": "f",
    "FP64": "d",
}
"""The format character of each numeric datatype, which means the same to `struct` and to NumPy."""

_LENGTH = struct.Struct("<I")


def join_strings(strings: Iterable[bytes]) -> bytes:
    """Encode the elements of a `BYTES` tensor, each with its length in front."""
    return b"".join(part for string in strings for part in (_LENGTH.pack(len(string)), string))


def split_strings(data: bytes | memoryview) -> Iterator[bytes]:
    """Yield the elements of a `BYTES` tensor. Raise `ValueError` if the last one is truncated."""
    at = 0
    while at < len(data):
        start = at + _LENGTH.size
        if start > len(data) or (at := start + _LENGTH.unpack_from(data, at)[0]) > len(data):
            raise ValueError("an element is longer than the bytes that are left")
        yield bytes(data[start:at])
