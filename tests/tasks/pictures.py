"""Builds image files and colour profiles that Pillow cannot write, from their specifications."""

import io
import itertools
import struct
import zlib

import numpy as np
import pillow_heif
import tifffile
from PIL import Image

from tests.checkpoints import picture

CAT = picture().resize((61, 40))

# Each column is a primary in XYZ, adapted to D50.
SRGB = np.array([[0.43607, 0.38515, 0.14307], [0.22249, 0.71687, 0.06061], [0.01392, 0.09708, 0.71410]])
DISPLAY_P3 = np.array(
    [[0.51512, 0.29198, 0.15710], [0.24120, 0.69225, 0.06657], [-0.00105, 0.04189, 0.78407]]
)
ADOBE_RGB = np.array([[0.60974, 0.20528, 0.14919], [0.31111, 0.62567, 0.06322], [0.01947, 0.06087, 0.74457]])
D50 = (0.9642, 1, 0.8249)


def srgb_to_light(values):
    return np.where(values <= 0.04045, values / 12.92, ((values + 0.055) / 1.055) ** 2.4)


def light_to_srgb(light):
    light = light.clip(0, 1)
    return np.where(light <= 0.0031308, light * 12.92, 1.055 * light ** (1 / 2.4) - 0.055)


def rgb_profile(primaries, to_light) -> bytes:
    tags = {b"%cXYZ" % name: _xyz(column) for name, column in zip(b"rgb", primaries.T, strict=True)}
    return _profile(b"mntrRGB XYZ ", tags | {b"%cTRC" % name: _curve(to_light) for name in b"rgb"})


def grey_profile(to_light) -> bytes:
    return _profile(b"mntrGRAYXYZ ", {b"kTRC": _curve(to_light)})


def cmyk_profile() -> bytes:
    """Return the profile of a press whose inks are all grey. Each ink lowers L* by a quarter."""
    grid = [(round(255 * (1 - sum(inks) / 4)), 128, 128) for inks in itertools.product((0, 1), repeat=4)]
    table = b"mft1\0\0\0\0" + bytes([4, 3, 2, 0]) + _fixed(np.eye(3).flat)
    table += bytes(range(256)) * 4 + bytes(itertools.chain(*grid)) + bytes(range(256)) * 3
    return _profile(b"prtrCMYKLab ", {b"A2B0": table})


def _fixed(numbers) -> bytes:
    return b"".join(struct.pack(">i", round(number * 65536)) for number in numbers)


def _xyz(numbers) -> bytes:
    return b"XYZ \0\0\0\0" + _fixed(numbers)


def _curve(to_light) -> bytes:
    points = (to_light(np.linspace(0, 1, 1024)) * 65535).round().astype(">u2")
    return b"curv\0\0\0\0" + struct.pack(">I", len(points)) + points.tobytes()


def _profile(kind: bytes, tags: dict[bytes, bytes]) -> bytes:
    tags = tags | {b"wtpt": _xyz(D50)}
    table, at = struct.pack(">I", len(tags)), 132 + 12 * len(tags)
    for name, content in tags.items():
        table += struct.pack(">4sII", name, at, len(content))
        at += len(content)
    header = struct.pack(">I4xI12s12x4s28x12s48x", at, 0x02100000, kind, b"acsp", _fixed(D50))
    return header + table + b"".join(tags.values())


def chunk(kind: bytes, content: bytes = b"") -> bytes:
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))


def png(size, bits: int, colour: int, rows, chunks: bytes = b"") -> bytes:
    header = chunk(b"IHDR", struct.pack(">IIBB3x", *size, bits, colour))
    pixels = chunk(b"IDAT", zlib.compress(b"".join(b"\0" + bytes(row) for row in rows), 1))
    return b"\x89PNG\r\n\x1a\n" + header + chunks + pixels + chunk(b"IEND")


def segment(marker: int, content: bytes) -> bytes:
    return struct.pack(">BBH", 0xFF, marker, len(content) + 2) + content


def tiff(values, **options) -> bytes:
    file = io.BytesIO()
    tifffile.imwrite(file, values, **options)
    return file.getvalue()


def heic(image: Image.Image, **options) -> bytes:
    file = io.BytesIO()
    pillow_heif.from_bytes(image.mode, image.size, image.tobytes()).save(file, quality=95, **options)
    return file.getvalue()


def icon(inner: bytes) -> bytes:
    """Return an icon that states a size of 16 by 16 pixels, whatever it holds."""
    return struct.pack("<HHHBBBBHHII", 0, 1, 1, 16, 16, 0, 0, 1, 32, len(inner), 22) + inner
