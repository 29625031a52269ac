"""The parent of a stage process, which replaces the process when it dies, hangs or gets stuck."""

import contextlib
import gc
import logging
import os
import secrets
import shutil
import sys
import time
from collections import deque
from functools import partial
from pathlib import Path
from typing import NoReturn

from batchyard.broker.supervisor_client import SupervisorClient
from batchyard.errors import BrokerUnavailable, SetupError
from batchyard.messages import FatalCall, Stage
from batchyard.packages import installation
from batchyard.policy import blame
from batchyard.policy.blame import CrashReport
from batchyard.policy.breaker import fatal_call
from batchyard.policy.cache_entries import CacheLimits
from batchyard.policy.process_activity import ProcessActivity, RecordedCall
from batchyard.policy.watchdog import LATE_SECONDS, HangDetector
from batchyard.settings import Settings
from batchyard.stage import metrics, spans
from batchyard.stage.supervisor.activity import ActivityRecorder
from batchyard.stage.supervisor.child import ChildProcess, is_clean_stop, is_own_doing
from batchyard.stage.supervisor.state_file import CrashStateFile
from batchyard.system.process_tree import adopt_orphans, kill_children
from batchyard.telemetry import monitor, prometheus

log = logging.getLogger(__name__)

TICK_SECONDS = 0.5
"""How often the supervisor checks on its child."""
MAX_TICK_SECONDS = 4 * TICK_SECONDS
"""A longer gap between two checks means that the supervisor was not running either."""
MIN_RESTART_SECONDS = 1
"""A child that dies while it is idle is replaced no more often than this."""


class ProcessSupervisor:
    """Forks the stage process, watches it, and reports each of its deaths to Redis.

    The supervisor runs no model code, so it outlives a crash. The pod does not restart, and the lost items
    are replayed at once. The exception is a container that is killed whole, as for running out of memory:
    the next supervisor then finds the crash state file, and reports the death late.

    The supervisor is a process and not a thread, because a call that holds the GIL would stop a thread. For
    the same reason it renews the lease of a child that is too busy to send heartbeats, and serves the pod's
    probes and metrics. It installs the pool's packages before it forks, so that has no time limit.

    The main thread writes all of the state. The thread that serves the probes only reads it.
    """

    def __init__(self, stage: Stage, settings: Settings) -> None:
        if settings.pool is None:
            raise SetupError("BATCHYARD_POOL is not set: it names the pool that this process works for")
        self._pool, self._stage, self._stuck_seconds = settings.pool, stage, settings.stuck_seconds
        self._limits = CacheLimits(load_seconds=settings.load_seconds)
        self._client = SupervisorClient(*settings.redis, settings.pool, stage)
        self._listener = monitor.open_port(settings)
        self._state_file = CrashStateFile(f"{settings.pool}-{stage}")
        needs_folder = self._listener and not settings.metrics_dir
        self._own_metrics_dir = _make_metrics_dir(self._state_file.path) if needs_folder else None
        self._metrics_dir = settings.metrics_dir or self._own_metrics_dir
        self._detector = HangDetector(ProcessActivity(_new_process_id()))
        self._unreported: deque[tuple[ProcessActivity, CrashReport, FatalCall | None]] = deque(maxlen=16)
        self._child, self._is_stopping = ChildProcess(), False
        self._ticked_at = time.monotonic()
        self._redis_error: str | None = None
        """Why Redis could not be used at the last tick. It is only tried while the child is late."""
        self._packages, self._cache_dir = settings.packages, settings.cache_dir
        self._is_installing = bool(settings.packages)

    def fork(self) -> ActivityRecorder:
        """Fork the stage process, and return once in each child, including each replacement.

        The parent never returns. It supervises until it is told to stop, and then exits.
        """
        if leftover := self._state_file.read():
            self._record_death(
                leftover, "was killed with its parent, as a container is when its memory runs out"
            )
        if self._listener:
            probes = {"/healthz": self._why_unhealthy, "/readyz": self._why_unready}
            monitor.serve(self._listener, probes, partial(prometheus.render_stage_metrics, self._metrics_dir))
        if self._is_installing:
            self._install_packages()
        self._child.catch_signals()
        adopt_orphans()
        gc.freeze()  # This keeps the memory of the imported modules shared with every child.
        while not self._is_stopping:
            activity = self._detector.activity
            self._state_file.write(activity)
            if self._child.fork():
                if self._listener:
                    self._listener.close()
                is_restart = activity.last_death is not None
                metrics.start(self._pool, self._stage, self._metrics_dir, is_restart=is_restart)
                spans.start(self._stage)
                return ActivityRecorder(self._state_file, activity)
            self._supervise()
            kill_children()  # The processes that its models started would otherwise keep their memory.
        return self._exit(0)

    def _install_packages(self) -> None:
        """Install the packages for every child to inherit. A failure ends the process, and so the container.

        A pod that ends is never ready, so the pods before it keep serving, and the status quotes its reason.
        """
        try:
            installation.activate(installation.install(self._packages, self._cache_dir, os.environ))
        except SetupError as error:
            self._exit(f"batchyard: {error}")
        self._ticked_at = time.monotonic()
        self._is_installing = False

    def _supervise(self) -> None:
        """Wait until the child exits or has to be killed, and record its death unless it stopped cleanly."""
        started = time.monotonic()
        while (code := self._wait_one_tick()) is None:
            self._report_deaths()
            if self._kill_if_hung():
                return
            if self._detector.stuck_seconds >= 2 * self._stuck_seconds:
                activity = self._kill()
                if self._child.is_frozen:  # A freeze is not the fault of a model that was loading.
                    activity.calls, activity.loads, activity.closes = [], [], {}
                self._record_death(
                    activity, "was frozen" if self._child.is_frozen else "was stuck", blameless=True
                )
                return
        activity = self._read_activity()
        if code > 0 and not activity.started:  # The child has logged a mistake in its settings.
            self._exit(code)
        if self._is_stopping and is_clean_stop(code):
            return
        if activity.restart_reason:
            activity.calls, activity.loads, activity.closes = [], [], {}
            self._record_death(activity, f"was restarted: {activity.restart_reason}", blameless=True)
            return
        seconds = self._detector.longest_call_seconds + TICK_SECONDS if activity.calls else 0
        how = f"raised {activity.fatal_error}" if activity.fatal_error else self._child.describe_exit(code)
        self._record_death(activity, how, crashed=is_own_doing(code))
        self._detector.activity.crashed_after = seconds
        if not activity.calls and not activity.loads:
            time.sleep(max(started + MIN_RESTART_SECONDS - time.monotonic(), 0))

    def _wait_one_tick(self) -> int | None:
        """Wait for a tick or a signal, and pass on a signal to stop. Return the child's exit code, if any."""
        if self._child.wait(TICK_SECONDS):
            self._is_stopping = True
            self._state_file.remove()  # If the grace period ends in a kill, no item is to blame.
            self._child.terminate()
        return self._child.poll()

    def _kill_if_hung(self) -> bool:
        """Kill the child if a call has overrun, or a load or a close has held the GIL for too long.

        The child itself abandons a load or a close that leaves the GIL free.
        """
        (others_wait, deleted), detector, limits = self._check_child(), self._detector, self._limits
        stalled = f"held the GIL for {detector.gil_seconds:.0f} s"
        # A child that is stopping has no heartbeat while it closes its models, and times that itself.
        close_seconds = limits.exit_seconds + LATE_SECONDS if self._is_stopping else limits.close_seconds
        if hung := detector.hung_call(others_wait=others_wait, deleted=deleted):
            limit, activity = detector.limit_of(hung, others_wait, deleted), self._kill()
            activity.is_gil_held = detector.gil_seconds >= LATE_SECONDS
            remedy = (
                "its model was deleted"
                if hung.revision_id in deleted
                else "a longer timeoutSeconds allows more"
            )
            self._record_death(activity, f"was ended after over {limit:.0f} s in one call ({remedy})", hung)
        elif detector.is_close_hung(close_seconds):
            names, activity = ", ".join(detector.activity.closes.values()), self._kill()
            self._record_death(activity, f"was ended after close() of {names} {stalled}", blameless=True)
        elif detector.is_load_hung(limits.load_seconds, deleted):
            activity = self._kill()
            # If several loads and closes were running, the next process finds out which one it was.
            if len(activity.loads) == 1 and not activity.closes:
                why = f"its load {stalled} (BATCHYARD_LOAD_SECONDS allows more)"
                blame.record_hung_load(activity, activity.loads.pop(), why, limits.load_seconds, time.time())
            self._record_death(activity, f"was ended after a load {stalled}", blameless=True)
        else:
            return False
        self._detector.activity.forget(deleted)
        return True

    def _check_child(self) -> tuple[bool, set[str]]:
        """Read the child's activity, and renew its lease if it is too busy to.

        Return whether it keeps other items waiting, and those of its slow revisions whose model is deleted.
        """
        detector, now, others_wait, deleted = self._detector, time.monotonic(), False, set[str]()
        elapsed, self._ticked_at = min(now - self._ticked_at, MAX_TICK_SECONDS), now
        detector.observe(self._read_activity(), elapsed, frozen=self._child.is_frozen)
        try:
            is_working, slow = detector.is_busy and not self._child.is_frozen, detector.slow_revisions()
            # A child that closes its models to exit has left Redis, and a renewal would register it again.
            has_left = self._is_stopping and not detector.activity.calls and bool(detector.activity.closes)
            if is_working and not has_left and (detector.is_late or slow):
                others_wait = self._client.renew_lease(
                    detector.activity.shm_domain, detector.activity.process
                )
                deleted = set(filter(self._client.is_deleted, slow))
            elif detector.is_late:
                self._client.ping()
            self._redis_error = None
        except BrokerUnavailable as error:  # The child is waiting for Redis, so it is not stuck.
            self._redis_error = str(error)
            detector.reset_stuck_timers()
        return others_wait, deleted

    def _read_activity(self) -> ProcessActivity:
        """Return the child's activity, or the last good reading if the child is halfway through a write."""
        return self._state_file.read() or self._detector.activity

    def _kill(self) -> ProcessActivity:
        """Kill the child, and return what it was doing."""
        self._child.kill()
        return self._read_activity()

    def _record_death(
        self,
        activity: ProcessActivity,
        how: str,
        hung: RecordedCall | None = None,
        *,
        blameless: bool = False,
        crashed: bool = False,
    ) -> None:
        """Assign blame for a death, report it, and prepare the activity that the next child inherits."""
        why = f"the {self._stage} process {how}"
        log.warning("%s%s", why, "" if self._is_stopping else ": starting another")
        report = CrashReport(why) if blameless else blame.assign_blame(activity, why, hung, time.time())
        call = None if blameless else fatal_call(self._stage, activity, why, hung, crashed=crashed)
        self._unreported.append((activity, report, call))
        inherited = blame.activity_after_crash(activity, _new_process_id(), why, hung, time.time())
        self._detector = HangDetector(inherited)
        self._report_deaths()

    def _report_deaths(self) -> None:
        """Send the unreported deaths to Redis. If it is unreachable, the next tick tries again."""
        with contextlib.suppress(BrokerUnavailable):
            while self._unreported:
                activity, report, call = self._unreported[0]
                self._client.report_death(activity.shm_domain, activity.process, *report, call)
                self._unreported.popleft()

    def _exit(self, code: int | str) -> NoReturn:
        if self._own_metrics_dir:
            shutil.rmtree(self._own_metrics_dir, ignore_errors=True)
        self._state_file.remove()
        self._report_deaths()
        sys.exit(code)

    def _why_unhealthy(self) -> str | None:
        """Answer the liveness probe, which fails if the child's loop or the supervisor's own is stuck."""
        if self._is_installing:
            return None
        seconds = max(self._detector.stuck_seconds, time.monotonic() - self._ticked_at - MAX_TICK_SECONDS)
        return f"the loop has stood still for {seconds:.0f} s" if seconds >= self._stuck_seconds else None

    def _why_unready(self) -> str | None:
        if self._is_installing:
            return "it is installing the pool's packages"
        if error := self._redis_error:
            return error
        if self._detector.activity.is_ready:
            return None
        return "it has yet to read the registry and load its models"


def _new_process_id() -> str:
    """Return the name by which Redis will know a child."""
    return secrets.token_hex(6)


def _make_metrics_dir(state_file: Path | None) -> Path | None:
    """Make a metrics folder beside the state file, where the container's next supervisor finds it."""
    try:
        if state_file is None:
            raise OSError("the temporary folder cannot be written")
        (folder := state_file.with_suffix(".metrics")).mkdir(0o700, exist_ok=True)
        if folder.lstat().st_uid != os.getuid():
            raise OSError(f"{folder} is another user's")
        return folder
    except OSError as error:
        log.warning("this process has no metrics: %s", error)
        return None
