"""The one loop that does all the work. It decides when to list, and tries again after any error."""

import threading
import time
from collections.abc import Callable
from functools import partial

from batchyard.logs import Trouble
from batchyard_operator.reconcile import Reconciler

TICK_SECONDS = 1.0
RESYNC_SECONDS = 30.0
STUCK_SECONDS = 120.0
"""Longer than one step can take when each of its calls times out."""


class Loop:
    def __init__(self, reconciler: Reconciler, clock: Callable[[], float] = time.monotonic) -> None:
        self._reconciler = reconciler
        self._clock = clock
        self._dirty = threading.Event()
        self._resync_at = self._last_step = clock()
        self._troubles: dict[str, Trouble] = {}
        """The steps that failed at the last tick."""

    def mark_dirty(self) -> None:
        """Makes the next tick list the cluster. Any thread may call this."""
        self._dirty.set()

    @property
    def stuck(self) -> bool:
        """A step that fails is still a step: a restart would bring back neither Redis nor the API server."""
        return self._clock() - self._last_step > STUCK_SECONDS

    def run(self, stop: threading.Event) -> None:
        while not stop.is_set():
            self.tick()
            stop.wait(TICK_SECONDS)

    def tick(self) -> None:
        reconciler, now = self._reconciler, self._clock()
        failed: dict[str, Trouble] = {}
        current = True
        if self._dirty.is_set() or now >= self._resync_at:
            self._dirty.clear()  # First, so that a change during the listing is not lost.
            self._resync_at = now + RESYNC_SECONDS
            current = self._step("listing the namespace", reconciler.observe, failed)
        # The last listing is still good for a Redis that restarts while the API server is away.
        self._step("publishing the registry", partial(reconciler.publish, now), failed)
        for plan in reconciler.plans if current else ():
            self._step(f"reconciling {plan.resource.name}", partial(reconciler.reconcile, plan, now), failed)
        self._troubles = failed

    def _step(self, what: str, step: Callable[[], None], failed: dict[str, Trouble]) -> bool:
        """Says whether the step worked."""
        trouble = self._troubles.get(what) or Trouble(what)
        with trouble:
            step()
        if trouble.error is not None:
            failed[what] = trouble
            self._dirty.set()
        self._last_step = self._clock()
        return what not in failed
