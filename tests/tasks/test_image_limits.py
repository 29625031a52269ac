"""Tests each limit on an image, just below it and at ten times it, with memory and CPU time capped."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from batchyard.tasks.media.image_files import MAX_ASPECT, MAX_METADATA_BYTES, MAX_PIECES, MAX_SCANS
from tests.checkpoints import encoded
from tests.tasks.capped import capped
from tests.tasks.pictures import CAT, chunk, heic, icon, png, segment, tiff

JPEG = encoded(CAT, "JPEG")
PIXELS, PHOTO_PIXELS = "more than 80,000,000 pixels", "more than 250,000,000 pixels"
PIECES, METADATA = "more than 200,000 pieces", "metadata of more than 16 MiB"
BODY = 64 << 20


@pytest.fixture(scope="module")
def read():
    with capped("from batchyard.tasks.media.decode_image import read_image", "read_image(sent).size") as run:
        yield run


def blank_png(width, height):
    return png((width, height), 1, 0, [bytes(-(-width // 8))] * height)


def patched(data, after, skip, layout, *numbers):
    data = bytearray(data)
    struct.pack_into(layout, data, data.index(after) + skip, *numbers)
    return bytes(data)


def jpeg_of(width, height):
    """A decoder fills in grey where the data ends early, at the cost of a real picture."""
    return patched(JPEG, b"\xff\xc0", 5, ">HH", height, width)


def jpeg_with(header):
    return JPEG[:2] + header + JPEG[2:]


def scans(count):
    whole = encoded(Image.new("L", (2000, 2000)), "JPEG", progressive=True)
    last = whole[whole.rindex(b"\xff\xda") : -2]
    return whole[:-2] + last * (count - whole.count(b"\xff\xda")) + whole[-2:]


def png_with(chunks):
    return png((1, 1), 8, 0, [b"\0"], chunks)


def packed(kind, keyword, size):
    return chunk(kind, keyword + b"\0\0" + zlib.compress(bytes(size), 1))


def exif_of(size):
    return jpeg_with(segment(0xE1, b"Exif\0\0" + bytes(65_000)) * (size >> 16))


def tile_of(side):
    small = tiff(np.zeros((16, 16), np.uint8), tile=(16, 16), compression="zlib")
    for tag in (322, 323):
        small = patched(small, struct.pack("<HHI", tag, 4, 1), 8, "<I", side)
    return small


def strips(count):
    small = tiff(np.zeros((1, 1), np.uint8))
    return patched(small, struct.pack("<HHI", 273, 4, 1), 4, "<II", count, len(small)) + b"\x08\0\0\0" * count


def gif_with_comment(blocks):
    whole = encoded(Image.new("L", (1, 1)), "GIF", comment=b"x")
    return whole.replace(b"!\xfe\x01x", b"!\xfe" + b"\x01x" * blocks)


# Each case has what to send, the size that it is decoded at, and the MiB that this may take.
BELOW = {
    "photo pixels": (lambda: jpeg_of(18_250, 13_690), (4563, 3423), 120),
    "pixels": (lambda: blank_png(10_000, 7_999), (5000, 4000), 200),
    "aspect": (lambda: blank_png(MAX_ASPECT * 10, 10), (2000, 10), 20),
    "scans": (lambda: scans(MAX_SCANS), (2000, 2000), 60),
    "chunks": (lambda: png_with(chunk(b"prVt") * (MAX_PIECES - 2)), (1, 1), 60),
    "segments": (lambda: jpeg_with(segment(0xE5, b"") * (MAX_PIECES - 100)), CAT.size, 60),
    "strips": (lambda: strips(MAX_PIECES - 100), (1, 1), 120),
    "comment blocks": (lambda: gif_with_comment(MAX_PIECES), (1, 1), 60),
    "EXIF": (lambda: exif_of(MAX_METADATA_BYTES), CAT.size, 120),
    "profile": (lambda: png_with(packed(b"iCCP", b"p", MAX_METADATA_BYTES - 1) * 200), (1, 1), 120),
    "texts that are not needed": (lambda: png_with(packed(b"zTXt", b"Note", 1 << 20) * 5_000), (1, 1), 40),
}


@pytest.mark.parametrize(("make", "size", "megabytes"), BELOW.values(), ids=BELOW)
def test_just_below_a_limit_an_image_is_read(read, make, size, megabytes):
    assert read(make(), megabytes=megabytes, seconds=20) == str(size)


def bitmap_of(side):
    return patched(encoded(CAT, "BMP"), b"BM", 18, "<ii", side, side)


ABOVE = {
    "JPEG": (lambda: jpeg_of(50_000, 50_000), PHOTO_PIXELS),
    "HEIC": (lambda: patched(heic(CAT.resize((64, 64))), b"ispe", 8, ">II", 50_000, 50_000), "refused"),
    "PNG": (lambda: blank_png(28_300, 28_300), PIXELS),
    "BMP": (lambda: bitmap_of(28_300), PIXELS),
    "PNG in an icon": (lambda: icon(blank_png(28_300, 28_300)), PIXELS),
    "bitmap in an icon": (lambda: icon(bitmap_of(40_000)[14:]), PIXELS),
    "GIF frame": (lambda: patched(encoded(CAT, "GIF"), b",\0\0\0\0", 5, "<HH", 28_300, 28_300), PIXELS),
    "TIFF tile": (lambda: tile_of(28_320), PIXELS),
    "aspect": (lambda: blank_png(MAX_ASPECT * 100, 10), "20000x10: a side may be at most 200 times"),
    "scans": (lambda: scans(MAX_SCANS * 10), "more than 100 scans"),
    "chunks": (lambda: png_with(chunk(b"prVt") * MAX_PIECES * 10), PIECES),
    "segments": (lambda: jpeg_with(segment(0xE5, b"") * MAX_PIECES * 10), PIECES),
    "filler": (lambda: jpeg_with(segment(0xE5, b"") + bytes(BODY)), PIECES),
    "strips": (lambda: strips(MAX_PIECES * 10), PIECES),
    "comment blocks": (lambda: gif_with_comment(MAX_PIECES * 10), PIECES),
    "EXIF": (lambda: exif_of(MAX_METADATA_BYTES * 10), METADATA),
    "profile": (lambda: png_with(packed(b"iCCP", b"p", MAX_METADATA_BYTES * 10)), METADATA),
    "XMP": (lambda: png_with(packed(b"zTXt", b"XML:com.adobe.xmp", MAX_METADATA_BYTES * 10)), METADATA),
}


@pytest.mark.parametrize(("make", "message"), ABOVE.values(), ids=ABOVE)
def test_ten_times_past_a_limit_the_refusal_is_cheap(read, make, message):
    assert message in read(make(), megabytes=64, seconds=5)


def test_frames_after_the_first_cost_nothing(read):
    one = encoded(Image.new("P", (2000, 2000)), "GIF")
    many = one[:-1] + one[one.index(b",\0\0\0\0") : -1] * 2000 + b";"
    assert read(many, megabytes=60, seconds=5) == "(2000, 2000)"


@pytest.mark.parametrize("unit", [b" ", b"AA ", b"%41"])
def test_a_wrapping_costs_a_few_times_its_size(read, unit):
    sent = b"data:;base64," + unit * ((4 << 20) // len(unit))
    assert read(sent, megabytes=50, seconds=10).startswith("refused")
