"""The two headers that every answer has."""

import re
import secrets
import time
from collections.abc import Sequence

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from batchyard.messages import Stage, Timing

_REQUEST_ID = re.compile(rb"[\w.:-]{1,128}")


class StampAnswers:
    """Adds `X-Request-Id`, the caller's if it is plain, and `Server-Timing` from `state.timings`."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()

        async def stamp(message: Message) -> None:
            if message["type"] == "http.response.start":
                given = dict(scope["headers"]).get(b"x-request-id", b"")
                timing = server_timing(scope["state"].get("timings", ()), time.perf_counter() - started)
                message["headers"] = [
                    *message["headers"],
                    (
                        b"x-request-id",
                        given if _REQUEST_ID.fullmatch(given) else secrets.token_hex(8).encode(),
                    ),
                    (b"server-timing", timing.encode()),
                ]
            await send(message)

        await self._app(scope, receive, stamp)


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
