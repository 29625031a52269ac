"""Reads a Content-Encoding, and undoes the compression that it names."""

import zlib
from collections.abc import Iterator

from batchyard.errors import MalformedRequest, TooLarge, UnsupportedEncoding

GZIP_MAGIC = b"\x1f\x8b"
MAX_GZIP_MEMBERS = 2048
_STEP_IN, _STEP_OUT = 2**16, 2**20

_READ = {"gzip", "x-gzip", "deflate"}
_UNREAD = {"br", "zstd", "compress", "x-compress", "bzip2", "xz", "lz4", "snappy", "aws-chunked"}


def compression(header: str) -> str | None:
    """Words that name none are passed over: clients put `identity`, `none` and `utf-8` here."""
    words = (word.strip() for word in header.lower().split(","))
    codings = [word for word in words if word in _READ or word in _UNREAD]
    if codings[1:] or _UNREAD.intersection(codings):
        raise UnsupportedEncoding(
            f"the Content-Encoding {', '.join(codings[:3])} is not supported: use gzip or deflate, once"
        )
    return codings[0] if codings else None


def inflate(body: bytes, coding: str) -> Iterator[bytes]:
    """Yields pieces of bounded size. The content tells the format, since the label is often wrong."""
    if body.startswith(GZIP_MAGIC) or _has_zlib_header(body):
        window = zlib.MAX_WBITS | 32
    elif coding == "deflate" and _starts_as_bare_deflate(body):  # as .NET and PHP write it
        window = -zlib.MAX_WBITS
    else:  # a proxy has decompressed it, and left the header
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
                    raise MalformedRequest(f"the {coding} body was cut short")
                at += len(given) - len(stream.unused_data if stream.eof else stream.unconsumed_tail)
                yield piece
            if len(body) - at <= 2 and not body[at:].strip():
                return
    except zlib.error as error:
        raise MalformedRequest(
            f"the {coding} body is damaged ({error}): with curl, write --data-binary and not -d"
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
