"""A stage process's side of the watch: each run of an author's code is on the slate before it begins."""

import itertools
import logging
import os
import re
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

from msgspec.structs import replace

from batchyard.errors import FatalError, causes, describe
from batchyard.policy.watchdog import CallPace, ModelCall, ProcessActivity
from batchyard.stage.jobs import Job
from batchyard.stage.supervisor.state_file import CrashStateFile

log = logging.getLogger(__name__)

_STICKY = re.compile(
    r"CUDA.{0,80}(device-side assert|illegal memory access|illegal instruction|misaligned address|"
    r"launch failure|launch timed out|uncorrectable ECC|hardware stack error|invalid program counter)",
    re.IGNORECASE | re.DOTALL,
)
"""After one of these, every later call on the device fails too."""


class ActivityRecorder:
    """Any thread may call it."""

    def __init__(self, slate: CrashStateFile, notes: ProcessActivity) -> None:
        self._slate, self._notes, self._writing = slate, notes, _Writing(slate, notes)
        self.process, self.last_death = notes.process, notes.last_death
        self._paces, self._numbers = dict(notes.paces), itertools.count()
        self._uncalled: set[str] = set()
        """The revisions that have not run since they were loaded."""

    def start(self, place: str) -> None:
        with self._writing as notes:
            notes.started, notes.place = True, place

    def ready(self) -> None:
        with self._writing as notes:
            notes.is_ready = True

    def looked(self) -> None:
        self._notes.looks += 1  # the next heartbeat writes it

    def beaten(self, place: str, has_work: bool) -> None:
        with self._writing as notes:
            notes.beats, notes.place, notes.has_work = notes.beats + 1, place, has_work

    @contextmanager
    def calling(self, jobs: Sequence[Job], *, goes_on: bool = False) -> Iterator[None]:
        """The later steps of a stream have their own pace, since its first may take far longer.

        None is taken for a hang sooner than a first step would be: those so far may have had nothing to do.
        """
        first, started = jobs[0], time.monotonic()
        line = f"{first.revision}+" if goes_on else first.revision
        pace, is_first = self._paces.get(line) or CallPace(), line in self._uncalled
        if goes_on and (opening := self._paces.get(first.revision)):
            pace = replace(pace, slowest=max(pace.slowest, opening.slowest))
        call = ModelCall(next(self._numbers), line, first.item, len(jobs), first.timeout, pace, is_first)
        with self._writing as notes:
            notes.calls.append(call)
        try:
            yield
            self._paces[line] = call.pace_after(time.monotonic() - started, time.time())
            self._uncalled.discard(line)
        except Exception as error:
            if any(map(_is_fatal, causes(error))):
                self.die(error, call=call)
            raise
        finally:
            with self._writing as notes:
                notes.calls.remove(call)

    @contextmanager
    def loading(self, revision: str) -> Iterator[None]:
        with self._writing as notes:
            notes.loads.append(revision)
            self._uncalled |= {revision, f"{revision}+"}
        try:
            yield
        except Exception as error:
            if any(map(_is_fatal, causes(error))):
                self.die(error, load=revision)
            raise
        finally:
            with self._writing as notes:
                notes.loads.remove(revision)
                notes.crashes.pop(revision, None)

    def refusal(self, revision: str) -> str | None:
        """Why it may not be loaded yet."""
        crash = self._notes.crashes.get(revision)
        return crash.backoff_reason(time.time()) if crash else None

    @property
    def has_suspect_load(self) -> bool:
        """One that was under way at the last death too."""
        return any(revision in self._notes.crashes for revision in list(self._notes.loads))

    def die(self, error: Exception, *, call: ModelCall | None = None, load: str | None = None) -> NoReturn:
        """At once, since nothing that an unsound process goes on to answer can be trusted."""
        log.error("the process is unsound", exc_info=error)
        with self._writing as notes:
            notes.calls, notes.loads = [call] if call else [], [load] if load else []
            notes.last_words = describe(error)[:250]
            self._slate.write(notes)
            os._exit(os.EX_SOFTWARE)


class _Writing:
    """Changes the notes under a lock, and puts them on the slate. A generator would cost each item more."""

    def __init__(self, slate: CrashStateFile, notes: ProcessActivity) -> None:
        self._slate, self._notes, self._lock = slate, notes, threading.Lock()

    def __enter__(self) -> ProcessActivity:
        self._lock.acquire()
        return self._notes

    def __exit__(self, *_: object) -> None:
        try:
            self._slate.write(self._notes)
        finally:
            self._lock.release()


def _is_fatal(error: BaseException) -> bool:
    """CUDA says so only in words. Other kinds of error are not searched, since they may quote a caller."""
    if isinstance(error, FatalError):
        return True
    is_a_librarys = isinstance(error, RuntimeError) or type(error).__module__.startswith("onnxruntime")
    return is_a_librarys and bool(_STICKY.search(str(error)[:2000]))
