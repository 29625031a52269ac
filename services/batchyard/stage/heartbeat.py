"""The thread that keeps a stage process known to the others, however long its work takes."""

import contextlib
import threading
import time
from collections.abc import Callable

from batchyard.broker.work import Work
from batchyard.errors import BrokerUnavailable
from batchyard.logs import Trouble
from batchyard.messages import Report
from batchyard.transport import Transport

BEAT_SECONDS = 1
SWEEP_SECONDS = 5


class Heartbeat:
    """Reports, passes the pool's current revisions to `follow`, and sweeps shared memory."""

    def __init__(
        self,
        work: Work,
        transport: Transport,
        pool: str,
        report: Callable[[], Report],
        follow: Callable[[list[str]], None],
    ) -> None:
        self._work, self._transport, self._pool = work, transport, pool
        self._report, self._follow = report, follow
        self._version: str | None = None
        self._current: list[str] = []
        self._sweep_at = 0.0
        self._stopping = False
        self._due = threading.Event()
        self._thread = threading.Thread(target=self._keep_beating, name="heartbeat", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def hurry(self) -> None:
        """Beats now. A beat rings for waiting work, so this is also how a finished load gets its items."""
        self._due.set()

    def stop(self) -> None:
        self._stopping = True
        self._due.set()
        self._thread.join()
        with contextlib.suppress(BrokerUnavailable):
            self._work.leave()
            registry = self._work.registry()
            if registry and all(model.pool != self._pool for model in registry.models):
                self._transport.sweep(set)  # the pool has been deleted, so no later process will

    def _keep_beating(self) -> None:
        trouble = Trouble("the heartbeat")
        while not self._stopping:
            self._due.clear()
            with trouble:
                self._beat()
            self._due.wait(BEAT_SECONDS)

    def _beat(self) -> None:
        if self._work.beat(self._report()) != self._version and (registry := self._work.registry()):
            self._version = registry.version
            self._current = [m.revision.id for m in registry.models if m.revision and m.pool == self._pool]
        self._follow(self._current)
        if time.monotonic() >= self._sweep_at:
            self._sweep_at = time.monotonic() + SWEEP_SECONDS
            self._transport.sweep(self._work.ended)
