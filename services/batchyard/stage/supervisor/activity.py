"""The child's side of supervision: it records each model call and each load before it begins."""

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

_STICKY_CUDA_ERROR = re.compile(
    r"CUDA.{0,80}(device-side assert|illegal memory access|illegal instruction|misaligned address|"
    r"launch failure|launch timed out|uncorrectable ECC|hardware stack error|invalid program counter)",
    re.IGNORECASE | re.DOTALL,
)
"""After one of these errors, every later call on the device fails too."""


class ActivityRecorder:
    """Keeps the crash state file up to date with what this stage process is doing.

    From that record the supervisor tells a slow call from a hang, and knows which item or load to blame for
    a death. The recorder also ends the process when a call or a load raises an error that cannot be
    recovered from.

    Any thread may call it, and one lock guards the record and the file. The exception is the count of polls,
    which only the main thread changes.
    """

    def __init__(self, state_file: CrashStateFile, activity: ProcessActivity) -> None:
        self._state_file, self._activity = state_file, activity
        self._updating = _LockedUpdate(state_file, activity)
        self.process, self.last_death = activity.process, activity.last_death
        self._call_numbers = itertools.count()
        self._paces = dict(activity.paces)
        """How long calls have taken, by revision id. The later steps of streams are under the id and "+"."""
        self._not_yet_called: set[str] = set()
        """The keys of `_paces` that have had no call since their model was loaded."""

    def record_start(self, shm_domain: str) -> None:
        with self._updating as activity:
            activity.started, activity.shm_domain = True, shm_domain

    def record_ready(self) -> None:
        with self._updating as activity:
            activity.is_ready = True

    def record_poll(self) -> None:
        """Count one pass of the main loop. To save time, the count is only written with the next update."""
        self._activity.loop_passes += 1

    def record_heartbeat(self, shm_domain: str, has_work: bool) -> None:
        with self._updating as activity:
            activity.heartbeats, activity.shm_domain, activity.has_work = (
                activity.heartbeats + 1,
                shm_domain,
                has_work,
            )

    @contextmanager
    def calling(self, jobs: Sequence[Job], *, is_later_step: bool = False) -> Iterator[None]:
        """Record a call of model code on these jobs for as long as it runs, and learn from its duration.

        The later steps of a stream are timed apart from its first, which may take far longer. They still get
        at least as much time as a first step, because the ones so far may have had nothing to do.
        """
        first, started, new_pace = jobs[0], time.monotonic(), None
        key = f"{first.revision_id}+" if is_later_step else first.revision_id
        with self._updating as activity:
            pace, is_first = self._paces.get(key) or CallPace(), key in self._not_yet_called
            if is_later_step and (first_step := self._paces.get(first.revision_id)):
                pace = replace(pace, slowest=max(pace.slowest, first_step.slowest))
            call = ModelCall(
                next(self._call_numbers), key, first.item_id, len(jobs), first.timeout, pace, is_first
            )
            activity.calls.append(call)
        try:
            yield
            new_pace = call.pace_after(time.monotonic() - started, time.time())
        except Exception as error:
            if any(map(_is_fatal, causes(error))):
                self.abort(error, call=call)
            raise
        finally:
            with self._updating as activity:
                activity.calls.remove(call)
                if new_pace is not None:
                    self._paces[key] = new_pace
                    self._not_yet_called.discard(key)

    @contextmanager
    def loading(self, revision: str) -> Iterator[None]:
        """Record a load for as long as it runs. If the process survives, forget its earlier crashes."""
        with self._updating as activity:
            activity.loads.append(revision)
            self._not_yet_called |= {revision, f"{revision}+"}
        try:
            yield
        except Exception as error:
            if any(map(_is_fatal, causes(error))):
                self.abort(error, load=revision)
            raise
        finally:
            with self._updating as activity:
                activity.loads.remove(revision)
                activity.crashes.pop(revision, None)

    def load_backoff_reason(self, revision: str) -> str | None:
        """Return why a revision whose load keeps crashing the process may not be loaded yet, or None."""
        with self._updating.lock:
            crashes = self._activity.crashes.get(revision)
        return crashes.backoff_reason(time.time()) if crashes else None

    @property
    def has_suspect_load(self) -> bool:
        """Whether a model is loading now that was also loading when an earlier process died."""
        with self._updating.lock:
            return any(revision in self._activity.crashes for revision in self._activity.loads)

    def abort(self, error: Exception, *, call: ModelCall | None = None, load: str | None = None) -> NoReturn:
        """End the process at once, leaving only this call or load to be blamed.

        Nothing is cleaned up first, because no answer that the process gave after such an error could be
        trusted.
        """
        log.error("the process cannot recover from this error, and exits", exc_info=error)
        with self._updating as activity:
            activity.calls, activity.loads = [call] if call else [], [load] if load else []
            activity.fatal_error = describe(error)[:250]
            self._state_file.write(activity)
            os._exit(os.EX_SOFTWARE)


class _LockedUpdate:
    """A context manager that lends out the activity under a lock, and then writes it to the file.

    It is a class because it runs twice for each item, and `@contextmanager` is slower.
    """

    def __init__(self, state_file: CrashStateFile, activity: ProcessActivity) -> None:
        self._state_file, self._activity, self.lock = state_file, activity, threading.Lock()

    def __enter__(self) -> ProcessActivity:
        self.lock.acquire()
        return self._activity

    def __exit__(self, *_: object) -> None:
        try:
            self._state_file.write(self._activity)
        finally:
            self.lock.release()


def _is_fatal(error: BaseException) -> bool:
    """Return whether an error leaves the process unusable.

    CUDA says so only in the message. The messages of other types of error are not searched, because they may
    quote a caller's input.
    """
    if isinstance(error, FatalError):
        return True
    is_from_engine = isinstance(error, RuntimeError) or type(error).__module__.startswith("onnxruntime")
    return is_from_engine and bool(_STICKY_CUDA_ERROR.search(str(error)[:2000]))
