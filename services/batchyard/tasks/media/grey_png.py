"""Writes greyscale PNG files, and reads a grid of pixels from them, with only the standard library.

Every row is stored as its difference from the row above, which is PNG's filter "Up". A column can then be
read without decoding the others, so the gateway can compare two masks or depth maps in milliseconds.
"""

import struct
import zlib
from itertools import accumulate

UP_FILTER = 2

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_HEADER = struct.Struct(">II5s")
_EIGHT_BIT_GREY = bytes([8, 0, 0, 0, 0])


def write_png(width: int, height: int, rows: bytes) -> bytes:
    """Return a file. Each of `rows` is the byte `UP_FILTER`, and then the row's differences, modulo 256."""
    chunks = (
        b"IHDR" + _HEADER.pack(width, height, _EIGHT_BIT_GREY),
        b"IDAT" + zlib.compress(rows, 3),
        b"IEND",
    )
    return _SIGNATURE + b"".join(
        (len(each) - 4).to_bytes(4) + each + zlib.crc32(each).to_bytes(4) for each in chunks
    )


def read_grid(file: bytes, side: int) -> list[int]:
    """Return `side` times `side` evenly spaced pixels. Raises ValueError unless `write_png` made the file."""
    width, height, form = _HEADER.unpack_from(file, 16)
    if form != _EIGHT_BIT_GREY or file[37:41] != b"IDAT":
        raise ValueError("the file is not a plain greyscale PNG")
    stride = width + 1
    rows = zlib.decompressobj().decompress(file[41:], stride * height)
    if len(rows) != stride * height or set(rows[::stride]) != {UP_FILTER}:
        raise ValueError("the file's rows have another filter")
    columns = (list(accumulate(rows[1 + x :: stride])) for x in _spread(width, side))
    heights = _spread(height, side)
    return [column[y] % 256 for column in columns for y in heights]


def _spread(length: int, count: int) -> list[int]:
    return [(2 * at + 1) * length // (2 * count) for at in range(count)]
