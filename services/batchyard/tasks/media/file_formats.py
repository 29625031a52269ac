"""Identifies a file's format from its first bytes, because callers label files wrongly or not at all."""

import json
import re

_SIGNATURES = {
    # These are the image formats that can be decoded.
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "WebP": rb"RIFF....WEBP",
    "GIF": rb"GIF8[79]a",
    "BMP": rb"BM.{12}.\0\0\0",
    "TIFF": rb"(?:II|MM)(?:[*+]\0|\0[*+])",
    "AVIF": rb"....ftyp(?:avi[fs]|m[is]f1(?:....){1,8}avi[fs])",
    "HEIC": rb"....ftyp(?:he[iv][cxms]|m[is]f1)",
    "JPEG 2000": rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  ",
    "ICO": rb"\0\0\x01\0",
    "PPM": rb"P[1-6f]\s+(?:#|\d+\s+[\d#])",
    # The rest are audio and video, or are recognised only so that an error can name them.
    "SVG": rb"(?:\xef\xbb\xbf)?\s*(?:<[?!][^>]*>\s*)*<svg",
    "HTML": rb"(?i:(?:\xef\xbb\xbf)?\s*<(?:!doctype html|html))",
    "PDF": rb"%PDF-",
    "PostScript": rb"%!PS|\xc5\xd0\xd3\xc6",
    "JPEG XL": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "Photoshop": rb"8BPS\0",
    "OpenEXR": rb"v/1\x01",
    "DICOM": rb".{128}DICM",
    "Canon RAW": rb"....ftypcrx ",
    "video": rb"....ftyp|\x1a\x45\xdf\xa3|RIFF....AVI ",
    "audio": (
        rb"(?:RIFF|RIFX|RF64)....WAVE|riff.\x91|ID3[\x02-\x04]|OggS\0|fLaC[\0\x80]|FORM....AIF[FC]|caff\0\x01"
        rb"|\.snd\0|#!AMR|0&\xb2u|\xff[\xe2\xe3\xf0-\xf5\xf9-\xfd]"
    ),
    "ZIP": rb"PK\x03\x04",
    "gzip": rb"\x1f\x8b\x08",
    "NumPy": rb"\x93NUMPY",
    "Git LFS pointer": rb"version https://git-lfs",
}
_PATTERNS = {name: re.compile(signature, re.DOTALL) for name, signature in _SIGNATURES.items()}
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19]")
_HEAD = 4096


def format_of(data: bytes) -> str | None:
    return next((name for name, pattern in _PATTERNS.items() if pattern.match(data, 0, _HEAD)), None)


def as_text(data: bytes) -> str | None:
    """Return the text in the bytes, or None if they are not text in UTF-8, UTF-16 or UTF-32."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeError:
        return None
    return None if _CONTROL.search(text, 0, _HEAD) else text
