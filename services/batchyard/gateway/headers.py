"""The headers of an answer."""

import re
import secrets
import time
from collections.abc import Sequence

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from batchyard.messages import Stage, Timing

MAX_POSITIONS = 100
"""Proxies refuse an answer whose headers pass 4 KiB."""

_REQUEST_ID = re.compile(rb"[\w.:-]{1,128}")


class StampAnswers:
    """Adds `X-Request-Id`, the caller's if it is plain, and `Server-Timing` from `state.timings`."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()

        async def stamp(message: Message) -> None:
            if message["type"] == "http.response.start":
                given, timings = dict(scope["headers"]), scope["state"].get("timings", ())
                added = stamps(given.get(b"x-request-id", b""), timings, time.perf_counter() - started)
                if b"expect" in given and message["status"] >= 300:
                    # The body may never follow, and then the next request would be taken for it.
                    added.append((b"connection", b"close"))
                message["headers"] = [*message["headers"], *added]
            await send(message)

        await self._app(scope, receive, stamp)


def stamps(request_id: bytes, timings: Sequence[Timing], seconds: float) -> list[tuple[bytes, bytes]]:
    return [
        (b"x-request-id", request_id if _REQUEST_ID.fullmatch(request_id) else secrets.token_hex(8).encode()),
        (b"server-timing", server_timing(timings, seconds).encode()),
    ]


def truncated(positions: Sequence[int]) -> str:
    """The first so many, and then how many more: `0, 3, +250`."""
    more = len(positions) - MAX_POSITIONS
    return ", ".join(map(str, positions[:MAX_POSITIONS])) + (f", +{more}" if more > 0 else "")


def server_timing(timings: Sequence[Timing], seconds: float) -> str:
    entries = []
    for each in timings:
        note = f"{'batch' if each.stage is Stage.INFER else 'group'} of {each.group}"
        if each.stage is not Stage.PREPROCESS:
            note += ", shared memory" if each.shared_memory else ", Redis"
        entries += [
            f"{each.stage}-wait;dur={each.wait:.0f}",
            f'{each.stage};dur={each.work:.1f};desc="{note}"',
        ]
    return ", ".join([*entries, f"total;dur={seconds * 1000:.1f}"])
