"""Sends background traffic that checks every answer, and never retries a request."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from tests.e2e import cluster


class Traffic:
    """Calls `call` on threads throughout a `with` block. It gets a new number each time, and may raise."""

    def __init__(self, call, callers=4):
        self._call, self._count = call, callers
        self._numbers, self._stop, self._threads = (
            itertools.count(),
            threading.Event(),
            ThreadPoolExecutor(callers),
        )
        self.results, self.slowest = [], 0.0

    def __enter__(self):
        self._callers = [self._threads.submit(self._keep_calling) for _ in range(self._count)]
        try:
            self.wait_for_more()
        except BaseException:
            self._stop.set()
            raise
        return self

    def __exit__(self, error, *_):
        try:
            if not error:
                self.wait_for_more()
        finally:
            self._stop.set()
            self._threads.shutdown()
        for caller in self._callers:
            caller.result()

    def __str__(self):
        return f"{len(self.results)} right answers, the slowest in {self.slowest:.1f} s"

    def wait_for_more(self, count=20):
        """Wait for `count` more results, and return those that arrived during the wait."""
        start = len(self.results)

        def have_come():
            for caller in filter(lambda caller: caller.done(), self._callers):
                caller.result()
            return len(self.results) >= start + count

        cluster.until("there are more answers", have_come, seconds=140)
        return self.results[start:]

    def _keep_calling(self):
        while not self._stop.is_set():
            started = time.monotonic()
            self.results.append(self._call(next(self._numbers)))
            self.slowest = max(self.slowest, time.monotonic() - started)


class Trace(NamedTuple):
    pod: str
    in_shared_memory: bool


def trace(gateway, model, number):
    """Send one request to claim/traced/model.py."""
    response = gateway.post(f"/models/{model}", json={"inputs": number})
    answer = cluster.answer(response)
    assert answer["y"] == 2 * number
    return Trace(
        answer["pod"], "shared memory" in response.headers["Server-Timing"].partition("postprocess")[0]
    )


def traced(gateway, model, callers=4):
    return Traffic(lambda number: trace(gateway, model, number), callers)
