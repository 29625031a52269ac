"""Sends shadow copies to a pool at the moments that `policy.shadow_pacing` allows."""

import asyncio
import contextlib
import contextvars
import math
import time
from typing import Protocol

from batchyard.broker.rollout_client import RolloutClient
from batchyard.errors import BrokerUnavailable
from batchyard.policy.shadow_pacing import ShadowPacer

POLL_SECONDS = 0.05
REGISTER_SECONDS = 1
"""How often a gateway that has copies tells the others so, and counts them."""


class CopySource(Protocol):
    """The copies that wait for one candidate."""

    paused_until: float

    @property
    def has_copies(self) -> bool: ...

    async def send_group(self) -> None: ...


class CopySender:
    """Sends the copies for one pool, a group at a time. The models that are shadowed in it take turns."""

    def __init__(self, pool: str, client: RolloutClient) -> None:
        self._pool, self._client, self._registered_at = pool, client, -math.inf
        self.pacer = ShadowPacer(time.monotonic())
        self._turns: dict[CopySource, None] = {}
        """The sources that have copies waiting, as an ordered set."""
        self._changed = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    def enqueue(self, source: CopySource) -> None:
        self._turns[source] = None
        if self._task is None or self._task.done():
            # In the live request's context, its id would appear in the log lines of others' copies.
            self._task = asyncio.create_task(self._send(), context=contextvars.Context())

    def wake(self) -> None:
        if self._turns and self.pacer.may_send(time.monotonic()):
            self._changed.set()

    def stop(self) -> None:
        if self._task:
            self._task.cancel()

    async def _send(self) -> None:
        while turns := [each for each in self._turns if each.has_copies]:
            self._turns, now = dict.fromkeys(turns), time.monotonic()
            if now >= self._registered_at + REGISTER_SECONDS:
                await self._register()
                continue  # The copies may have been dropped meanwhile.
            source = next((each for each in turns if each.paused_until <= now), None)
            if source and self.pacer.may_send(now):
                self._turns[source] = self._turns.pop(source)
                await source.send_group()
                continue
            self._changed.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS):
                    await self._changed.wait()
        self._turns = {}

    async def _register(self) -> None:
        with contextlib.suppress(BrokerUnavailable):  # The other loops log the outage.
            self.pacer.gateways = await self._client.register_copy_sender(self._pool)
        self._registered_at = time.monotonic()
