"""Reads a request's body and decompresses it, within the limits on size, memory and time."""

import asyncio
import io

from starlette.requests import Request
from starlette.types import Message

from batchyard.errors import MalformedRequest, TooSlow
from batchyard.gateway.budget import MemoryReservation
from batchyard.gateway.http.transfer import MIN_BYTES_PER_SECOND, TransferDeadline
from batchyard.gateway.parsing.compression import decompress, read_content_encoding
from batchyard.gateway.parsing.limits import body_too_large
from batchyard.settings import Settings


async def read_body(request: Request, reservation: MemoryReservation, settings: Settings) -> bytes:
    """Return the body. One whose declared length cannot fit is refused before any of it is read."""
    limit = settings.max_body_bytes
    encodings = request.headers.getlist("content-encoding")
    encoding = read_content_encoding(",".join(encodings)) if encodings else None
    declared = int(request.headers.get("content-length", "").lstrip("0") or 0)
    if declared > limit:
        raise body_too_large(limit)
    reservation.check_room(declared)
    body = await _receive(request, reservation, declared, settings)
    if encoding is None:
        return body
    plain = io.BytesIO()
    for piece in decompress(body, encoding):
        if plain.tell() + len(piece) > limit:
            raise body_too_large(limit, " once it is decompressed")
        reservation.grow_to(len(body) + plain.tell() + len(piece))
        plain.write(piece)
        await asyncio.sleep(0)
    return plain.getvalue()


async def _receive(
    request: Request, reservation: MemoryReservation, declared: int, settings: Settings
) -> bytes:
    body = io.BytesIO()

    def append(message: Message) -> bool:
        """Add a piece to the body, and return whether more follows."""
        if message["type"] == "http.disconnect":
            raise MalformedRequest("the body was cut short")
        piece = message.get("body", b"")
        if (size := body.tell() + len(piece)) > settings.max_body_bytes:
            raise body_too_large(settings.max_body_bytes)
        # If concurrent uploads cannot all fit, some must stop early so that the others can finish.
        reservation.check_room(declared)
        reservation.grow_to(size)
        body.write(piece)
        return bool(message.get("more_body"))

    # Most bodies have arrived by now. Our connection layer says so, which saves a timer.
    if "body_has_arrived" in request.scope["state"] and not append(await request.receive()):
        return body.getvalue()
    clock = asyncio.get_running_loop().time
    deadline = TransferDeadline(settings.stuck_seconds, clock())
    try:
        async with asyncio.timeout_at(deadline.at) as timeout:
            while append(await request.receive()):
                deadline.record_progress(body.tell(), clock())
                timeout.reschedule(deadline.at)
            return body.getvalue()
    except TimeoutError:
        raise TooSlow(
            f"the body stalled or came too slowly, after {body.tell()} bytes: "
            f"send all that Content-Length declares, at {MIN_BYTES_PER_SECOND} bytes a second or more"
        ) from None
