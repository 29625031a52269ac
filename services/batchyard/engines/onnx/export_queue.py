"""Runs a process's background exports one at a time, however many models it loads and evicts."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from batchyard.engines.onnx.export_process import ExportRequest, build
from batchyard.engines.onnx.export_store import ExportResult
from batchyard.errors import describe
from batchyard.sources.store import EntryHold

RETRY_SECONDS = 3600
"""The time after a failed export during which it is not tried again."""

Listener = Callable[[ExportResult], None]


@dataclass
class _ExportJob:
    request: ExportRequest
    files: EntryHold
    listeners: list[Listener] = field(default_factory=list)
    running: bool = False


class ExportQueue:
    """Holds the pending exports, and runs them in order on one thread.

    Any thread may add or withdraw a request. Requests for the same folder share one export, and the
    checkpoint is kept on disk until that export ends.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._jobs: dict[Path, _ExportJob] = {}
        self._failures: dict[Path, tuple[float, ExportResult]] = {}
        self._working = False

    def failure(self, request: ExportRequest) -> ExportResult | None:
        """Return the result of the same export, if it failed within `RETRY_SECONDS`."""
        when, result = self._failures.get(request.export_folder.folder, (0, None))
        return result if time.monotonic() < when + RETRY_SECONDS else None

    def add(self, request: ExportRequest, listener: Listener) -> None:
        """Queue an export. The listener gets its result on the export thread, and must not raise."""
        files = request.store.hold(request.recipe.path)
        with self._lock:
            job = self._jobs.setdefault(request.export_folder.folder, _ExportJob(request, files))
            job.listeners.append(listener)
            if not self._working:
                threading.Thread(target=self._work, name="optimize", daemon=True).start()
                self._working = True
        if job.files is not files:
            files.close()

    def withdraw(self, request: ExportRequest, listener: Listener) -> None:
        """Remove a listener, and drop the export if it has no listener left and has not started.

        An export that has started runs to its end. Otherwise a model that is often evicted would never get
        one.
        """
        with self._lock:
            job = self._jobs.get(request.export_folder.folder)
            if job and listener in job.listeners:
                job.listeners.remove(listener)
                if not job.listeners and not job.running:
                    del self._jobs[request.export_folder.folder]
                    job.files.close()

    def _work(self) -> None:
        while job := self._next():
            self._run(job)

    def _next(self) -> _ExportJob | None:
        with self._lock:
            if job := next(iter(self._jobs.values()), None):
                job.running = True
            self._working = job is not None
            return job

    def _run(self, job: _ExportJob) -> None:
        folder = job.request.export_folder.folder
        try:
            result = build(job.request, background=True)
        except Exception as error:
            result = ExportResult(fault=describe(error))
            now = time.monotonic()
            recent = {path: each for path, each in self._failures.items() if now < each[0] + RETRY_SECONDS}
            self._failures = recent | {folder: (now, result)}
        with self._lock:
            del self._jobs[folder]
        job.files.close()
        while job.listeners:
            job.listeners.pop(0)(result)


EXPORT_QUEUE = ExportQueue()
