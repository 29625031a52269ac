"""The threads that batches run on."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self, TypeVar

log = logging.getLogger(__name__)

T = TypeVar("T")


class ExecutionSlots:
    """Batches run side by side only as far as every one of them allows.

    The lowest free lane is always taken, so a model that runs alone always sees the same thread.
    """

    def __init__(self, on_busy: Callable[[float], None] = lambda _: None) -> None:
        """`on_busy` hears of each second in which some lane computed, once."""
        self._on_busy, self._counted_until = on_busy, 0.0
        self._threads: list[ThreadPoolExecutor] = []
        self._allowed: dict[int, int] = {}
        """By busy lane: how many batches its own allows."""
        self._changed = threading.Condition()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for thread in self._threads:
            thread.shutdown()

    def wait_for_room(self, allowed: int | None = None, seconds: float | None = None) -> bool:
        """True once the running batches allow another, and one that allows `allowed` could join them."""

        def has_room() -> bool:
            limits = [*self._allowed.values(), allowed]
            return all(limit is None or len(self._allowed) < limit for limit in limits)

        with self._changed:
            return self._changed.wait_for(has_room, seconds)

    def start(self, allowed: int, compute: Callable[[], T], publish: Callable[[T], None]) -> None:
        """The lane counts as free once `compute` returns, so the next claim overlaps with `publish`."""
        with self._changed:
            if not self._allowed:
                self._counted_until = time.monotonic()
            lane = min(set(range(len(self._allowed) + 1)) - set(self._allowed))
            self._allowed[lane] = allowed
        if lane == len(self._threads):
            self._threads.append(ThreadPoolExecutor(1, f"lane-{lane}"))
        self._threads[lane].submit(self._run, lane, compute, publish).add_done_callback(_log_failure)

    def _run(self, lane: int, compute: Callable[[], T], publish: Callable[[T], None]) -> None:
        try:
            result = compute()
        finally:
            with self._changed:
                del self._allowed[lane]
                self._changed.notify()
                since, self._counted_until = self._counted_until, time.monotonic()
                self._on_busy(self._counted_until - since)
        publish(result)


def _log_failure(future: Future[None]) -> None:
    if error := future.exception():
        log.error("a batch was lost", exc_info=error)
