"""Reads and writes large JSON values a slice at a time.

Numbers take many times more memory as Python objects than as text, and one call that converts a whole large
answer would hold the GIL, and so stall the event loop, even from another thread.
"""

import codecs
from collections.abc import Iterable, Iterator, Sequence

import msgspec

from batchyard.gateway.http.pieces import Piece

SLICE_BYTES = 2**17

_floats = msgspec.json.Decoder(list[float])


def read_floats(text: bytes) -> Iterator[list[float]]:
    """Yield consecutive slices of a list of numbers. Raise `msgspec.DecodeError` for any other JSON."""
    opening, start = b"", 0
    while len(text) - start > SLICE_BYTES:
        comma = text.rfind(b",", start, start + SLICE_BYTES)
        if comma < 0:
            raise msgspec.DecodeError("it is not a list of numbers")
        yield _floats.decode(b"%b%b]" % (opening, text[start:comma]))
        opening, start = b"[", comma + 1
    yield _floats.decode(opening + text[start:])


def write_list(slices: Iterable[Sequence[object]]) -> Iterator[bytes]:
    """Yield the JSON of one list that holds the values of all the slices."""
    yield b"["
    separator = b""
    for values in filter(None, slices):
        yield separator + msgspec.json.encode(values)[1:-1]
        separator = b","
    yield b"]"


def join_as_list(values: Iterable[Iterable[Piece]]) -> Iterator[Piece]:
    """Yield the JSON of a list whose values have each been written already, in pieces."""
    yield b"["
    for at, pieces in enumerate(values):
        yield b"," if at else b""
        yield from pieces
    yield b"]"


def escape(utf8: bytes | memoryview) -> Iterator[bytes]:
    """Yield a text as a JSON string without its quotes. Raise `UnicodeError` if it is not UTF-8."""
    slices = (utf8[at : at + SLICE_BYTES] for at in range(0, len(utf8), SLICE_BYTES))
    for text in codecs.iterdecode(map(bytes, slices), "utf-8"):
        yield msgspec.json.encode(text)[1:-1]


def open_object(fields: dict[str, object], last: str) -> bytes:
    """Return the JSON of an object up to the value of one more field, which is named `last`."""
    return msgspec.json.encode(fields | {last: None}).removesuffix(b"null}")
