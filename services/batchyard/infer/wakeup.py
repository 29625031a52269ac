"""How the infer loop sleeps until there is news."""

import contextlib
import math
import queue
import time

from batchyard.broker.stage_client import StageClient
from batchyard.errors import BrokerUnavailable

RECONNECT_SECONDS = 0.5


class Wakeup:
    """Wakes the loop. It is a queue, since that is safe to use from a signal handler."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[None] = queue.SimpleQueue()

    def sound(self) -> None:
        self._calls.put(None)

    def reset(self) -> None:
        while not self._calls.empty():
            self._calls.get()

    def wait(self, until: float) -> None:
        with contextlib.suppress(queue.Empty):
            self._calls.get(timeout=None if until == math.inf else max(until - time.monotonic(), 0))

    def pause(self, seconds: float) -> None:
        self.wait(time.monotonic() + seconds)
        self.reset()

    def relay(self, work: StageClient) -> None:
        """Passes on the bell. The loop does not block on it, because Redis times out up to 0.1 s late."""
        while True:
            try:
                if work.wait_for_wakeup():
                    self.sound()
            except BrokerUnavailable:  # the heartbeat logs it
                time.sleep(RECONNECT_SECONDS)
