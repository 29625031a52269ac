"""Runs a source's requests on other threads.

The threads are daemons, so that none keeps a stopping process alive until its request has ended.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")

THREADS = 8


def run_in_parallel(calls: Sequence[Callable[[], None]]) -> None:
    """Run the calls, and raise the first error."""
    waiting, failures = deque(calls), list[BaseException]()

    def work() -> None:
        while not failures:
            try:
                call = waiting.popleft()
            except IndexError:
                return
            try:
                call()
            except BaseException as error:  # A panic in obstore is no Exception.
                failures.append(error)

    threads = [threading.Thread(target=work, daemon=True) for _ in calls[:THREADS]]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if failures:
        raise failures[0]


def run_with_timeout(seconds: float, call: Callable[[], T]) -> T:
    """Return what the call returns, or raise TimeoutError and leave the call running."""
    outcome: Future[T] = Future()

    def work() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return outcome.result(seconds)
