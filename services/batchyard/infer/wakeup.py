"""Lets the infer loop sleep until there may be something to do."""

import contextlib
import math
import queue
import threading
import time

from batchyard.broker.stage_client import StageClient
from batchyard.errors import BrokerUnavailable

RECONNECT_SECONDS = 0.5
"""How long to wait before trying again when Redis is unreachable."""


class Wakeup:
    """An event that wakes the infer loop for new items, a change in the cache, a finished step or a signal.

    The main thread waits and clears, and any thread may set it. It is built on `SimpleQueue` because that,
    unlike `threading.Event`, is safe to use from a signal handler.
    """

    def __init__(self) -> None:
        self._pending: queue.SimpleQueue[None] = queue.SimpleQueue()

    def set(self) -> None:
        self._pending.put(None)

    def clear(self) -> None:
        while not self._pending.empty():
            self._pending.get()

    def wait(self, until: float) -> None:
        """Block until the event is set, or until the monotonic clock reaches `until`."""
        with contextlib.suppress(queue.Empty):
            self._pending.get(timeout=None if until == math.inf else max(until - time.monotonic(), 0))

    def listen(self, client: StageClient) -> None:
        """Start a thread that sets the event whenever Redis notifies this process.

        The loop does not block on Redis itself, because Redis's timeouts can be up to 0.1 s late.
        """
        threading.Thread(target=self._relay, args=(client,), name="wakeup", daemon=True).start()

    def _relay(self, client: StageClient) -> None:
        while True:
            try:
                if client.wait_for_wakeup():
                    self.set()
            except BrokerUnavailable:  # The heartbeat logs the outage.
                time.sleep(RECONNECT_SECONDS)
