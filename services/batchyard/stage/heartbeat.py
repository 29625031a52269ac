"""The thread that keeps a stage process known to the others, however long its work takes."""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence

from batchyard.broker.stage_client import StageClient
from batchyard.errors import BrokerUnavailable
from batchyard.messages import LoadCommand, OtherDomains, ProcessReport, ServedModel
from batchyard.stage.supervisor.activity import ActivityRecorder
from batchyard.telemetry.logs import SuppressAndLogOnce
from batchyard.tensors.transport import TensorTransport

BEAT_SECONDS = 1
PAUSE_SECONDS = 0.02
"""Between two beats, however much there is to tell."""
SWEEP_SECONDS = 2


class PoolRevisions:
    """One pool's part of the registry."""

    def __init__(self, pool: str, version: str | None = None, models: Sequence[ServedModel] = ()) -> None:
        self.version = version
        ours = [(model, each) for model in models for each in model.revisions if each.pool == pool]
        self.revisions = {each.id: each for model, each in ours if each is not model.draft}
        self.pinned = [each for model, each in ours if each is model.revision and model.pinned]
        self.successors = [each for model, each in ours if each is model.successor]
        self.drafts = [each for model, each in ours if each is model.draft]
        self.is_shared = len({model.name for model, _ in ours}) > 1


class Heartbeat:
    """Reports, passes the pool's roster and orders to `follow`, and sweeps shared memory."""

    def __init__(
        self,
        work: StageClient,
        transport: TensorTransport,
        logbook: ActivityRecorder,
        report: Callable[[], ProcessReport],
        follow: Callable[[PoolRevisions, Sequence[LoadCommand]], None],
    ) -> None:
        self._work, self._transport, self._logbook = work, transport, logbook
        self._report, self._follow = report, follow
        self.roster = PoolRevisions(work.pool)
        self.elsewhere = OtherDomains()
        self._sweep_at = 0.0
        self._stopping = False
        self._due = threading.Event()
        self._thread = threading.Thread(target=self._keep_beating, name="heartbeat", daemon=True)

    def start(self) -> None:
        self._logbook.start(self._work.shm_domain)
        self._thread.start()

    def hurry(self) -> None:
        """Beats now. A beat rings if work waits, so this is also how a finished load gets its items."""
        self._due.set()

    def stop(self) -> None:
        self._stopping = True
        self._due.set()
        self._thread.join()
        with contextlib.suppress(BrokerUnavailable):
            self._work.deregister()
            registry = self._work.read_registry()
            is_deleted = registry and not PoolRevisions(self._work.pool, *registry).revisions
            self._transport.sweep(
                set if is_deleted else self._work.finished_items
            )  # no later process may come here

    def _keep_beating(self) -> None:
        trouble = SuppressAndLogOnce("the heartbeat")
        while not self._stopping:
            with trouble:
                self._beat()
            time.sleep(PAUSE_SECONDS)
            self._due.wait(BEAT_SECONDS)
            self._due.clear()

    def _beat(self) -> None:
        if self.roster.version is None:  # so that the first report says whether there is anything to load
            self._read_roster()
        version, orders, has_work, self.elsewhere = self._work.heartbeat(self._report())
        self._logbook.beaten(self._work.shm_domain, has_work)
        if version != self.roster.version:
            self._read_roster()
        self._follow(self.roster, orders)
        if time.monotonic() >= self._sweep_at:
            self._sweep_at = time.monotonic() + SWEEP_SECONDS
            self._transport.ensure_folder()
            self._work.shm_domain = self._transport.shm_domain
            self._transport.sweep(self._work.finished_items)

    def _read_roster(self) -> None:
        if registry := self._work.read_registry():
            self.roster = PoolRevisions(self._work.pool, *registry)
