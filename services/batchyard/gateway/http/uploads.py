"""Takes a body off the wire, decompressed, within the limits of size, room and time."""

import asyncio
import io

from starlette.requests import Request
from starlette.types import Message

from batchyard.errors import MalformedRequest, TooLarge, TooSlow
from batchyard.gateway.budget import MemoryReservation
from batchyard.gateway.http.transfer import MIN_RATE, TransferDeadline
from batchyard.gateway.parsing.codings import compression, inflate
from batchyard.settings import Settings


async def read_body(request: Request, hold: MemoryReservation, settings: Settings) -> bytes:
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


async def receive(request: Request, hold: MemoryReservation, declared: int, settings: Settings) -> bytes:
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
    pace = TransferDeadline(settings.stuck_seconds, clock())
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
