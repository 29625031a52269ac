"""Takes a body off the wire and undoes its compression, within the limits of size, room and time."""

import asyncio
import io
import zlib
from collections.abc import Iterator

from starlette.requests import Request
from starlette.types import Message

from batchyard.errors import MalformedRequest, TooLarge, TooSlow, UnsupportedEncoding
from batchyard.gateway.budget import Hold
from batchyard.gateway.pace import MIN_RATE, Pace
from batchyard.settings import Settings

GZIP_MAGIC = b"\x1f\x8b"
MAX_GZIP_MEMBERS = 2048
_STEP_IN, _STEP_OUT = 2**16, 2**20

_READ = {"gzip", "x-gzip", "deflate"}
_UNREAD = {"br", "zstd", "compress", "x-compress", "bzip2", "xz", "lz4", "snappy", "aws-chunked"}


async def read_body(request: Request, hold: Hold, settings: Settings) -> bytes:
    limit = settings.max_body_bytes
    coding = compression(",".join(request.headers.getlist("content-encoding")))
    declared = int(request.headers.get("content-length", "").lstrip("0") or 0)
    if declared > limit:
        raise too_large(limit)
    hold.expect(declared)
    body = await receive(request, hold, declared, settings)
    if coding is None:
        return body
    plain = io.BytesIO()
    for piece in inflate(body, coding):
        if plain.tell() + len(piece) > limit:
            raise too_large(limit, " once it is decompressed")
        hold.grow_to(len(body) + plain.tell() + len(piece))
        plain.write(piece)
        await asyncio.sleep(0)
    return plain.getvalue()


def too_large(limit: int, when: str = "") -> TooLarge:
    return TooLarge(f"a body may have {limit} bytes{when}: send fewer or smaller inputs")


async def receive(request: Request, hold: Hold, declared: int, settings: Settings) -> bytes:
    body = io.BytesIO()

    def take(message: Message) -> bool:
        """Says whether more follows."""
        if message["type"] == "http.disconnect":
            raise MalformedRequest("the body was cut short")
        size = body.tell() + len(message["body"])
        if size > settings.max_body_bytes:
            raise too_large(settings.max_body_bytes)
        hold.expect(declared)  # of uploads that have outgrown the room together, some stop early
        hold.grow_to(size)
        body.write(message["body"])
        return bool(message["more_body"])

    if "has_arrived" in request.scope["state"] and not take(await request.receive()):
        return body.getvalue()  # as most do, and then no timer is needed
    clock = asyncio.get_running_loop().time
    pace = Pace(settings.stuck_seconds, clock())
    try:
        async with asyncio.timeout_at(pace.due) as timeout:
            while take(await request.receive()):
                pace.note(body.tell(), clock())
                timeout.reschedule(pace.due)
            return body.getvalue()
    except TimeoutError:
        raise TooSlow(
            f"the body stalled or came too slowly, after {body.tell()} bytes: "
            f"send all that Content-Length declares, at {MIN_RATE} bytes a second or more"
        ) from None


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
