"""Decides when to reconcile: every second, and sooner after a watch's event or while work is under way."""

import threading
import time
from collections.abc import Callable

from batchyard_operator import metrics
from batchyard_operator.kube.objects import Json, Kind
from batchyard_operator.reconciler import Reconciler

TICK_SECONDS = 1.0
QUICK_SECONDS = 0.1
"""Between ticks while work is under way, and at the least, so that a burst of events is taken together."""
STUCK_SECONDS = 120.0
"""Longer than one step can take when each of its calls times out."""


class ReconcileLoop:
    def __init__(self, reconciler: Reconciler, clock: Callable[[], float] = time.monotonic) -> None:
        self._reconciler, self._clock = reconciler, clock
        self._news = threading.Event()

    def notice(self, kind: Kind, metadata: Json, *, gone: bool) -> None:
        """Takes a watch's event. Any thread may call this."""
        if self._reconciler.namespace.notice(kind, metadata, gone=gone):
            self._news.set()

    @property
    def stuck(self) -> bool:
        """A step that fails is still a step: a restart would bring back neither Redis nor the API server."""
        return self._clock() - self._reconciler.steps.last_ended > STUCK_SECONDS

    def run(self, stop: threading.Event) -> None:
        while not stop.is_set():
            self._news.clear()  # First, so that an event during the tick is not lost.
            busy = self.tick()
            stop.wait(QUICK_SECONDS)
            if not busy:
                self._news.wait(TICK_SECONDS - QUICK_SECONDS)

    def tick(self) -> bool:
        """Says whether the next one should follow at once."""
        steps = self._reconciler.steps
        steps.begin_pass()
        with metrics.RECONCILE_SECONDS.time():
            self._reconciler.reconcile(self._clock())
        if steps.failed:
            metrics.RECONCILE_ERRORS.inc()
        return not steps.failed and self._reconciler.is_busy
