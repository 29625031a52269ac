"""The one loop that does all the work. It decides when to read, and tries again after any error."""

import threading
import time
from collections.abc import Callable
from functools import partial

from batchyard.logs import Trouble
from batchyard_operator.objects import Json, Kind
from batchyard_operator.reconcile import Reconciler

TICK_SECONDS = 1.0
QUICK_SECONDS = 0.1
"""Between ticks while work is under way, and at the least, so that a burst of events is taken together."""
WRITE_SECONDS = 0.3
"""How long one tick goes on writing statuses."""
RESYNC_SECONDS = 30.0
STUCK_SECONDS = 120.0
"""Longer than one step can take when each of its calls times out."""


class Loop:
    def __init__(self, reconciler: Reconciler, clock: Callable[[], float] = time.monotonic) -> None:
        self._reconciler = reconciler
        self._clock = clock
        self._news = threading.Event()
        self._resync_at = self._last_step = clock()
        self._troubles: dict[str, Trouble] = {}
        """The steps that failed at the last tick."""
        self._failed: dict[str, Trouble] = {}

    def notice(self, kind: Kind, metadata: Json, *, gone: bool) -> None:
        """Takes a watch's event. Any thread may call this."""
        if self._reconciler.namespace.notice(kind, metadata, gone=gone):
            self._news.set()

    @property
    def stuck(self) -> bool:
        """A step that fails is still a step: a restart would bring back neither Redis nor the API server."""
        return self._clock() - self._last_step > STUCK_SECONDS

    def run(self, stop: threading.Event) -> None:
        while not stop.is_set():
            self._news.clear()  # First, so that an event during the tick is not lost.
            busy = self.tick()
            stop.wait(QUICK_SECONDS)
            if not busy:
                self._news.wait(TICK_SECONDS - QUICK_SECONDS)

    def tick(self) -> bool:
        """Says whether the next one should follow at once."""
        reconciler, now = self._reconciler, self._clock()
        self._troubles, self._failed = self._failed, {}
        current = self._observe(now)
        # What was last read is still good for a Redis that restarts while the API server is away.
        self._step("reading the pools' counts", partial(reconciler.survey, now))
        self._step("publishing the registry", reconciler.publish)
        if current:
            for name in reconciler.pools:
                self._step(f"arranging the pods of the pool {name}", partial(reconciler.arrange, name, now))
                self._step(f"deploying the pool {name}", partial(reconciler.deploy, name, now))
            self._step("writing statuses", self._report)
            self._step("writing Events", self._narrate)
        return not self._failed and bool(reconciler.outbox or reconciler.events or reconciler.under_way)

    def _observe(self, now: float) -> bool:
        everything = now >= self._resync_at
        worked = self._step("reading the namespace", partial(self._reconciler.observe, everything=everything))
        if everything or not worked:
            self._resync_at = now + RESYNC_SECONDS if worked else now
        return worked

    def _report(self) -> None:
        self._reconciler.judge()
        outbox, end = self._reconciler.outbox, self._clock() + WRITE_SECONDS
        while outbox and (now := self._clock()) < end:
            outbox.send(now)

    def _narrate(self) -> None:
        """Only one a tick while statuses wait, since those are what others wait for."""
        events, end = self._reconciler.events, self._clock() + WRITE_SECONDS
        while events and self._clock() < end:
            events.send()
            if self._reconciler.outbox:
                break

    def _step(self, what: str, step: Callable[[], None]) -> bool:
        """Says whether the step worked."""
        trouble = self._troubles.get(what) or Trouble(what)
        with trouble:
            step()
        if trouble.error is not None:
            self._failed[what] = trouble
        self._last_step = self._clock()
        return trouble.error is None
