"""Runs a process's background builds one at a time, however many models it loads and evicts."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from batchyard.engines.builder import Order, build
from batchyard.engines.store import Verdict
from batchyard.errors import describe
from batchyard.sources.store import Hold

RETRY_SECONDS = 3600
"""How long a build that failed is left alone."""

Listener = Callable[[Verdict], None]


@dataclass
class _Job:
    order: Order
    files: Hold
    listeners: list[Listener] = field(default_factory=list)
    running: bool = False


class Backlog:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._jobs: dict[Path, _Job] = {}
        self._failures: dict[Path, tuple[float, Verdict]] = {}
        self._working = False

    def failure(self, order: Order) -> Verdict | None:
        """How the same build ended, if it failed lately."""
        when, verdict = self._failures.get(order.slot.folder, (0, None))
        return verdict if time.monotonic() < when + RETRY_SECONDS else None

    def add(self, order: Order, listener: Listener) -> None:
        """The listener is called on another thread, and must not raise."""
        files = order.store.hold(order.recipe.path)
        with self._lock:
            job = self._jobs.setdefault(order.slot.folder, _Job(order, files))
            job.listeners.append(listener)
            if not self._working:
                threading.Thread(target=self._work, name="optimize", daemon=True).start()
                self._working = True
        if job.files is not files:
            files.close()

    def withdraw(self, order: Order, listener: Listener) -> None:
        """A build that nobody awaits is dropped, unless it has begun: a model that is often evicted would
        otherwise never get one."""
        with self._lock:
            job = self._jobs.get(order.slot.folder)
            if job and listener in job.listeners:
                job.listeners.remove(listener)
                if not job.listeners and not job.running:
                    del self._jobs[order.slot.folder]
                    job.files.close()

    def _work(self) -> None:
        while job := self._next():
            self._run(job)

    def _next(self) -> _Job | None:
        with self._lock:
            if job := next(iter(self._jobs.values()), None):
                job.running = True
            self._working = job is not None
            return job

    def _run(self, job: _Job) -> None:
        folder = job.order.slot.folder
        try:
            verdict = build(job.order, background=True)
        except Exception as error:
            verdict = Verdict(fault=describe(error))
            self._failures[folder] = time.monotonic(), verdict
        with self._lock:
            del self._jobs[folder]
        job.files.close()
        while job.listeners:
            job.listeners.pop(0)(verdict)


BACKLOG = Backlog()
