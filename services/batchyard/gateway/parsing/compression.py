"""Reads the Content-Encoding header, and decompresses a body."""

import zlib
from collections.abc import Iterator

from batchyard.errors import MalformedRequest, TooLarge, UnsupportedEncoding

GZIP_MAGIC = b"\x1f\x8b"
MAX_GZIP_MEMBERS = 2048
_STEP_IN, _STEP_OUT = 2**16, 2**20

_SUPPORTED = {"gzip", "x-gzip", "deflate"}
_UNSUPPORTED = {"br", "zstd", "compress", "x-compress", "bzip2", "xz", "lz4", "snappy", "aws-chunked"}


def read_content_encoding(header: str) -> str | None:
    """Return the compression, or None. Other words are ignored: clients send `identity` and even `utf-8`."""
    words = (word.strip() for word in header.lower().split(","))
    encodings = [word for word in words if word in _SUPPORTED or word in _UNSUPPORTED]
    if encodings[1:] or _UNSUPPORTED.intersection(encodings):
        raise UnsupportedEncoding(
            f"the Content-Encoding {', '.join(encodings[:3])} is not supported: use gzip or deflate, once"
        )
    return encodings[0] if encodings else None


def decompress(body: bytes, encoding: str) -> Iterator[bytes]:
    """Yield the body in pieces of bounded size. The content decides the format, as labels are often wrong."""
    if body.startswith(GZIP_MAGIC) or _has_zlib_header(body):
        window = zlib.MAX_WBITS | 32
    elif encoding == "deflate" and _starts_as_bare_deflate(body):  # .NET and PHP write this form.
        window = -zlib.MAX_WBITS
    else:  # A proxy has decompressed the body, and left the header in place.
        yield body
        return
    at = 0
    try:
        for _ in range(MAX_GZIP_MEMBERS):
            stream = zlib.decompressobj(window)
            while not stream.eof:
                given = body[at : at + _STEP_IN]
                piece = stream.decompress(given, _STEP_OUT)
                if not (given or piece or stream.eof):
                    raise MalformedRequest(f"the {encoding} body was cut short")
                at += len(given) - len(stream.unused_data if stream.eof else stream.unconsumed_tail)
                yield piece
            if len(body) - at <= 2 and not body[at:].strip():
                return
    except zlib.error as error:
        raise MalformedRequest(
            f"the {encoding} body is damaged ({error}): with curl, write --data-binary and not -d"
        ) from None
    raise TooLarge(f"a gzip body may have {MAX_GZIP_MEMBERS} members: compress it as one")


def _has_zlib_header(body: bytes) -> bool:
    return len(body) > 1 and body[0] & 0x8F == zlib.DEFLATED and int.from_bytes(body[:2]) % 31 == 0


def _starts_as_bare_deflate(body: bytes) -> bool:
    stream = zlib.decompressobj(-zlib.MAX_WBITS)
    try:
        piece = stream.decompress(body[:_STEP_IN], _STEP_IN)
    except zlib.error:
        return False
    return not stream.unused_data.strip() and (stream.eof or len(piece) == _STEP_IN or len(body) > _STEP_IN)
