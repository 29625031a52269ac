"""The child's side of supervision: it records each model call and each load before it begins."""

import itertools
import logging
import math
import os
import re
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

from msgspec.structs import replace

from batchyard.errors import FatalError, causes, describe
from batchyard.messages import Revision, SharedBase
from batchyard.policy import blame
from batchyard.policy.blame import HeldBack
from batchyard.policy.process_activity import (
    BASE_PREFIX,
    CLOSE_STRIKES,
    LATER_STEP_SUFFIX,
    CallPace,
    ProcessActivity,
    RecentUse,
    RecordedCall,
)
from batchyard.stage.jobs import Job
from batchyard.stage.supervisor.cache_events import CacheSupervision
from batchyard.stage.supervisor.state_file import CrashStateFile

log = logging.getLogger(__name__)

_STICKY_CUDA_ERROR = re.compile(
    r"CUDA.{0,80}(device-side assert|illegal memory access|illegal instruction|misaligned address|"
    r"launch failure|launch timed out|uncorrectable ECC|hardware stack error|invalid program counter)",
    re.IGNORECASE | re.DOTALL,
)
"""After one of these errors, every later call on the device fails too."""
SEPARATION_POLL_SECONDS = 0.01
_NOTHING_HELD = HeldBack()


class ActivityRecorder(CacheSupervision):
    """Keeps the crash state file up to date with what this stage process is doing.

    From that record the supervisor tells a slow call from a hang, and knows which item or load to blame for
    a death. The recorder also ends the process when a call or a load raises an error that cannot be
    recovered from.

    Any thread may call it, and one lock guards the record and the file. The exceptions are the count of
    polls, the starved revisions and the working set, each of which only one thread changes.
    """

    def __init__(self, state_file: CrashStateFile, activity: ProcessActivity) -> None:
        self._state_file, self._activity = state_file, activity
        self._updating = _LockedUpdate(state_file, activity)
        self.process, self.last_death = activity.process, activity.last_death
        self.crashed_after, self.inherited_working_set = activity.crashed_after, activity.working_set
        self._loads: dict[str, object] = {}
        """A token for each revision's current load, by which an abandoned load knows that it was."""
        self._load_keys: dict[str, str] = {}
        """The key under which each running load is recorded, by its revision's id."""
        self._holds: dict[str, tuple[HeldBack, float]] = {}
        """What is held back for the load of each revision, and until when."""
        self._paces = dict(activity.paces)
        """How long calls have taken, by `RecordedCall.pace_key`."""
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

    def record_starved(self, revisions: Iterable[str]) -> None:
        """Note which revisions have waited long to be served. This too is written with the next update."""
        self._activity.starved = list(itertools.islice(revisions, 2))

    def record_working_set(self, working_set: dict[str, RecentUse]) -> None:
        """Note which revisions the next process should load. This too is written with the next update."""
        self._activity.working_set = working_set

    def record_registry(self, removed: Collection[str], has_several_models: bool) -> None:
        """Forget the crashes and hangs of the revisions that have left the registry."""
        with self._updating as activity:
            activity.forget(removed)
            activity.has_several_models = has_several_models

    def record_heartbeat(self, shm_domain: str, has_work: bool) -> None:
        with self._updating as activity:
            activity.heartbeats, activity.shm_domain, activity.has_work = (
                activity.heartbeats + 1,
                shm_domain,
                has_work,
            )

    @contextmanager
    def calling(
        self, jobs: Sequence[Job], *, is_later_step: bool = False, base: SharedBase | None = None
    ) -> Iterator[None]:
        """Record a call of model code on these jobs for as long as it runs, and learn from its duration.

        The later steps of a stream are timed apart from its first, which may take far longer. They still get
        at least as much time as a first step, because the ones so far may have had nothing to do.

        A call on the jobs of several fine-tunes is recorded under their `base`, so that a death counts
        against none of them until its items have run alone.
        """
        first, started, new_pace = jobs[0], time.monotonic(), None
        key = first.revision_id + LATER_STEP_SUFFIX if is_later_step else first.revision_id
        if base and any(job.revision_id != first.revision_id for job in jobs):
            key = BASE_PREFIX + base.id
        with self._updating as activity:
            pace, is_first = self._paces.get(key) or CallPace(), key in self._not_yet_called
            if is_later_step and (first_step := self._paces.get(first.revision_id)):
                pace = replace(pace, slowest=max(pace.slowest, first_step.slowest))
            activity.calls_started += 1
            call = RecordedCall(
                activity.calls_started, key, first.item_id, len(jobs), first.timeout, pace, is_first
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
    def loading_as(self, revision: str, key: str) -> Iterator[None]:
        """Record a revision's load under `key`, which is its own id, or its base's if it opens that."""
        self._load_keys[revision] = key
        try:
            with self.loading(key):
                yield
        finally:
            self._load_keys.pop(revision, None)

    @contextmanager
    def loading(self, revision: str) -> Iterator[None]:
        """Record a load for as long as it runs. If the process survives, forget its earlier crashes."""
        token, hold = object(), self._separate_from_suspects(revision)
        with self._updating as activity:
            activity.loads.append(revision)
            self._loads[revision] = token
            self._not_yet_called |= {revision, revision + LATER_STEP_SUFFIX}
        started = time.monotonic()
        try:
            yield
        except Exception as error:
            if any(map(_is_fatal, causes(error))):
                self.abort(error, load=revision)
            raise
        finally:
            with self._updating as activity:
                if self._loads.get(revision, token) is token:  # Otherwise a retry has taken over.
                    activity.hung_loads.pop(revision, None)
                if self._loads.get(revision) is token:
                    self._end_load(revision)
                    suspects = hold.all_items | blame.recent_culprits(activity, time.time()) - {revision}
                    if suspects:
                        now = time.monotonic()
                        self._holds[revision] = HeldBack(suspects), now + blame.head_start(now - started)

    def load_backoff_reason(self, revision: str) -> str | None:
        """Return why a revision whose load keeps hanging or crashing may not be loaded yet, or None."""
        with self._updating.lock:
            crashes, hangs = self._activity.crashes.get(revision), self._activity.hung_loads.get(revision)
        if hangs and time.time() < hangs.retry_at:
            return hangs.why
        return crashes.backoff_reason(time.time()) if crashes else None

    def held_back(self) -> HeldBack:
        """Return the revisions that must not run now, because they may crash the process under a load."""
        if not self._holds:
            return _NOTHING_HELD
        with self._updating.lock:
            self._holds = {id: each for id, each in self._holds.items() if time.monotonic() < each[1]}
            holds = [hold for hold, _ in self._holds.values()]
        return HeldBack(
            frozenset(id for hold in holds for id in hold.all_items),
            frozenset(id for hold in holds for id in hold.quarantined_items),
        )

    def close_model(self, revision: Revision, close: Callable[[], None]) -> None:
        """Call a model's `close` and record that, unless it has hung or crashed before."""
        if self._activity.close_strikes.get(revision.id, 0) >= CLOSE_STRIKES:
            log.warning("close() of %s is skipped, because an earlier call never returned", revision.model)
            return
        with self._updating as activity:
            activity.closes[revision.id] = revision.model
        try:
            close()
        finally:
            with self._updating as activity:
                activity.closes.pop(revision.id, None)
                activity.close_strikes.pop(revision.id, None)

    def abandon_load(self, revision: Revision, why: str | None, limit: float) -> None:
        with self._updating as activity:
            self._end_load(key := self._load_keys.pop(revision.id, revision.id))
            if why:
                blame.record_hung_load(activity, key, why, limit, time.time())

    def abandon_close(self, revision: Revision) -> None:
        with self._updating as activity:
            activity.closes.pop(revision.id, None)
            activity.close_strikes = blame.remember(activity.close_strikes, {revision.id: CLOSE_STRIKES})

    def forget_pace(self, revision: str) -> None:
        with self._updating.lock:
            for key in (revision, revision + LATER_STEP_SUFFIX):
                self._paces.pop(key, None)
                self._not_yet_called.discard(key)

    def restart(self, why: str) -> NoReturn:
        with self._updating as activity:
            activity.restart_reason = why
            self._state_file.write(activity)
            os._exit(os.EX_TEMPFAIL)

    def abort(
        self, error: Exception, *, call: RecordedCall | None = None, load: str | None = None
    ) -> NoReturn:
        """End the process at once, leaving only this call or load to be blamed.

        Nothing is cleaned up first, because no answer that the process gave after such an error could be
        trusted.
        """
        log.error("the process cannot recover from this error, and exits", exc_info=error)
        with self._updating as activity:
            activity.calls, activity.closes = [call] if call else [], {}
            if not call:  # Otherwise the loads stay on record, as interrupted by the call.
                activity.loads = [load] if load else []
            activity.fatal_error = describe(error)[:250]
            self._state_file.write(activity)
            os._exit(os.EX_SOFTWARE)

    def _separate_from_suspects(self, revision: str) -> HeldBack:
        """Hold back what ran when this revision's earlier loads died, and wait until none of it runs."""
        activity = self._activity
        with self._updating.lock:
            hold, record = (
                blame.held_back_for(revision, activity, time.time()),
                activity.interruptions.get(revision),
            )
            if not record:
                return hold
            self._holds[revision] = hold, math.inf
        while True:
            with self._updating.lock:
                is_calling = any(call.revision_id in hold.all_items for call in activity.calls)
                if not is_calling and record.revisions.isdisjoint(activity.loads):
                    return hold
            time.sleep(SEPARATION_POLL_SECONDS)

    def _end_load(self, revision: str) -> None:
        """Take a load off the record, with its crashes. The caller holds the lock."""
        activity = self._activity
        activity.loads = [each for each in activity.loads if each != revision]
        for record in (self._loads, self._holds, activity.crashes, activity.interruptions):
            record.pop(revision, None)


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
