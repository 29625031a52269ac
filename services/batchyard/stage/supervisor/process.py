"""The parent of each stage process. It runs no author's code, so nothing that an item does can stop it.

It replaces a process that has died, hung or got stuck, and tells Redis what that was doing. So one bad
item never puts a pod into CrashLoopBackOff, and its neighbours are run again at once.
"""

import contextlib
import gc
import logging
import os
import queue
import secrets
import shutil
import signal
import sys
import time
from collections import deque
from functools import partial
from pathlib import Path
from typing import NoReturn

from batchyard.broker.supervisor_client import SupervisorClient
from batchyard.errors import BrokerUnavailable, SetupError
from batchyard.messages import KILLED_FOR_MEMORY, Stage
from batchyard.policy import watchdog
from batchyard.policy.watchdog import CrashReport, HangDetector, ModelCall, ProcessActivity
from batchyard.resources import quantities
from batchyard.settings import Settings
from batchyard.stage import metrics, spans
from batchyard.stage.supervisor.activity import ActivityRecorder
from batchyard.stage.supervisor.state_file import CrashStateFile
from batchyard.system import hardware
from batchyard.system.process_tree import adopt_orphans, die_with_parent, kill_children
from batchyard.telemetry import monitor, prometheus

log = logging.getLogger(__name__)

TICK_SECONDS = 0.5
SHORTEST_LIFE_SECONDS = 1
"""A process that dies doing nothing is replaced no more often than this."""
_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGCHLD)


class ProcessSupervisor:
    def __init__(self, stage: Stage, settings: Settings) -> None:
        if settings.pool is None:
            raise SetupError("BATCHYARD_POOL is not set: it names the pool that this process works for")
        self._pool, self._stage, self._stuck_seconds = settings.pool, stage, settings.stuck_seconds
        self._witness = SupervisorClient(*settings.redis, settings.pool, stage)
        self._listener = monitor.open_port(settings)
        self._slate = CrashStateFile(f"{settings.pool}-{stage}")
        needs_folder = self._listener and not settings.metrics_dir
        self._own_folder = _folder_beside(self._slate.path) if needs_folder else None
        self._metrics_dir = settings.metrics_dir or self._own_folder
        self._watch = HangDetector(ProcessActivity(secrets.token_hex(6)))
        self._untold: deque[tuple[ProcessActivity, CrashReport]] = deque(maxlen=16)
        self._signals: queue.SimpleQueue[int] = queue.SimpleQueue()  # safe to use from a signal handler
        self._stopping = self._frozen = False
        self._ticked_at = time.monotonic()

    def fork(self) -> ActivityRecorder:
        """Returns in each new child. The parent stays in here, and exits when it has been told to stop."""
        if earlier := self._slate.read():
            self._bury(earlier, "was killed with its parent, as a container is when its memory runs out")
        if self._listener:
            probes = {"/healthz": self._trouble, "/readyz": self._unreadiness}
            monitor.serve(self._listener, probes, partial(prometheus.render_stage_metrics, self._metrics_dir))
        for number in _SIGNALS:
            signal.signal(number, lambda number, _: self._signals.put(number))
        adopt_orphans()
        gc.freeze()  # what has been imported stays shared with every child
        while not self._stopping:
            self._slate.write(self._watch.activity)
            if not (child := self._spawn()):
                is_restart = self._watch.activity.last_death is not None
                metrics.start(self._pool, self._stage, self._metrics_dir, is_restart=is_restart)
                spans.start(self._stage)
                return ActivityRecorder(self._slate, self._watch.activity)
            self._keep(child)
            kill_children()  # what its models had started, which would keep their memory
        return self._exit(0)

    def _exit(self, code: int) -> NoReturn:
        if self._own_folder:
            shutil.rmtree(self._own_folder, ignore_errors=True)
        self._slate.remove()
        self._testify()
        sys.exit(code)

    def _spawn(self) -> int:
        parent = os.getpid()
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)  # until the child has dropped our handlers
        if not (child := os.fork()):
            die_with_parent()
            if os.getppid() != parent:
                os._exit(1)
            for number in _SIGNALS:
                signal.signal(number, signal.SIG_DFL)
            if self._listener:
                self._listener.close()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
        return child

    def _keep(self, child: int) -> None:
        """Returns when that child has ended, and what it held has been given up."""
        born, kills, self._frozen = time.monotonic(), hardware.memory_kills(), False
        while (code := self._wait(child)) is None:
            self._testify()
            if hung := self._tick():
                limit = hung.time_limit(others_wait=True)
                how = f"was ended after over {limit:.0f} s in one call (a longer timeoutSeconds allows more)"
                return self._bury(self._kill(child), how, hung)
            if self._watch.stuck_seconds >= 2 * self._stuck_seconds:
                notes = self._kill(child)
                notes.loads = [] if self._frozen else notes.loads
                return self._bury(notes, "was frozen" if self._frozen else "was stuck", blameless=True)
        notes = self._read()
        if code > 0 and not notes.started:  # a mistake in its settings, which it has named
            self._exit(code)
        if self._stopping and code in (0, -signal.SIGTERM, -signal.SIGINT):
            return None
        how = _in_words(code, for_memory=hardware.memory_kills() > kills)
        self._bury(notes, f"raised {notes.last_words}" if notes.last_words else how)
        if not notes.calls and not notes.loads:
            time.sleep(max(born + SHORTEST_LIFE_SECONDS - time.monotonic(), 0))
        return None

    def _wait(self, child: int) -> int | None:
        """For a tick, or for news. Returns the child's exit code, once it has one."""
        with contextlib.suppress(queue.Empty):
            if self._signals.get(timeout=TICK_SECONDS) != signal.SIGCHLD:
                self._stopping = True
                self._slate.remove()  # if the grace period ends in a kill, that is no item's fault
                os.kill(child, signal.SIGTERM)
                os.kill(child, signal.SIGCONT)
        while True:
            # Of any child, since orphans come to us too.
            ended, status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
            if not ended:
                return None
            if ended == child and (os.WIFEXITED(status) or os.WIFSIGNALED(status)):
                return os.waitstatus_to_exitcode(status)
            if ended == child:
                self._frozen = os.WIFSTOPPED(status)

    def _tick(self) -> ModelCall | None:
        """Looks at the slate, and speaks for a child that is too busy to. Returns a call that has hung."""
        watch, now, others_wait = self._watch, time.monotonic(), False
        # A longer gap is one in which this process did not run either.
        watch.observe(self._read(), min(now - self._ticked_at, 4 * TICK_SECONDS), frozen=self._frozen)
        self._ticked_at = now
        try:
            if watch.is_busy and not self._frozen and (watch.is_late or watch.hung_call(others_wait=True)):
                others_wait = self._witness.renew_lease(watch.activity.place, watch.activity.process)
            elif watch.is_late:
                self._witness.ping()
        except BrokerUnavailable:
            watch.reset_stuck_timers()
        return watch.hung_call(others_wait=others_wait)

    def _read(self) -> ProcessActivity:
        return self._slate.read() or self._watch.activity

    def _kill(self, child: int) -> ProcessActivity:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        return self._read()

    def _bury(
        self, notes: ProcessActivity, how: str, hung: ModelCall | None = None, *, blameless: bool = False
    ) -> None:
        why = f"the {self._stage} process {how}"
        log.warning("%s%s", why, "" if self._stopping else ": starting another")
        self._untold.append(
            (notes, CrashReport(why) if blameless else watchdog.assign_blame(notes, why, hung))
        )
        self._watch = HangDetector(
            watchdog.activity_after_crash(notes, secrets.token_hex(6), why, hung, time.time())
        )
        self._testify()

    def _testify(self) -> None:
        with contextlib.suppress(BrokerUnavailable):  # then at the next tick
            while self._untold:
                notes, death = self._untold[0]
                self._witness.report_death(notes.place, notes.process, *death)
                self._untold.popleft()

    def _trouble(self) -> str | None:
        seconds = max(self._watch.stuck_seconds, time.monotonic() - self._ticked_at - 4 * TICK_SECONDS)
        return f"the loop has stood still for {seconds:.0f} s" if seconds >= self._stuck_seconds else None

    def _unreadiness(self) -> str | None:
        return (
            None if self._watch.activity.is_ready else "it has yet to read the registry and load its models"
        )


def _folder_beside(slate: Path | None) -> Path | None:
    """For the counts. Like the slate, it passes to the next supervisor when a whole container is killed."""
    try:
        if slate is None:
            raise OSError("the temporary folder cannot be written")
        (folder := slate.with_suffix(".metrics")).mkdir(0o700, exist_ok=True)
        if folder.lstat().st_uid != os.getuid():
            raise OSError(f"{folder} is another user's")
        return folder
    except OSError as error:
        log.warning("this process has no metrics: %s", error)
        return None


def _in_words(code: int, *, for_memory: bool) -> str:
    if code >= 0:
        return f"exited with code {code}"
    if code == -signal.SIGKILL and for_memory:
        return f"{KILLED_FOR_MEMORY}, of which it may use {quantities.format_bytes(hardware.usable_memory())}"
    if code == -signal.SIGKILL:
        return "was killed, perhaps for memory"
    return f"was ended by a signal: {signal.strsignal(-code)}"
