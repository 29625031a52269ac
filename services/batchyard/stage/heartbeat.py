"""The heartbeat, which tells Redis that a stage process is alive and what it has loaded."""

import contextlib
import math
import threading
import time
from collections.abc import Mapping

from batchyard.broker.stage_client import StageClient
from batchyard.errors import BrokerUnavailable
from batchyard.messages import ModelState, ProcessReport
from batchyard.policy import replicas
from batchyard.policy.replicas import WarmupState
from batchyard.settings import Settings
from batchyard.stage import metrics
from batchyard.stage.models.entry import M
from batchyard.stage.models.manager import ModelManager
from batchyard.stage.state import PoolRevisions, SharedState
from batchyard.stage.supervisor.activity import ActivityRecorder
from batchyard.telemetry.logs import SuppressAndLogOnce
from batchyard.tensors.transport import TensorTransport

INTERVAL_SECONDS = 1
MIN_INTERVAL_SECONDS = 0.02
"""The shortest gap between two heartbeats, however often one is requested."""
DELAY_SECONDS_PER_MODEL, MAX_DELAY_SECONDS = 0.0005, 0.5
"""How long a requested heartbeat waits, for each model in the report and at most.

A report of a thousand models takes longer to make than a fine-tune takes to load, and would delay that load.
"""
SWEEP_SECONDS = 2
"""How often the tensors of cancelled and expired items are removed from shared memory."""
PEER_WAIT_SECONDS = 6
"""How long a process that failed to load a pinned model waits to hear that a peer has loaded it.

This is long enough for every live process to report to a Redis that has restarted.
"""


class ProcessReporter:
    """Builds the report that each heartbeat carries, and decides when the process has become ready.

    The operator derives statuses from these reports, and the other replicas read them to decide which of
    them loads a model. Only the heartbeat thread calls this class.
    """

    def __init__(
        self,
        client: StageClient,
        settings: Settings,
        state: SharedState,
        activity: ActivityRecorder,
        models: ModelManager[M],
        no_gpu: str | None,
    ) -> None:
        self._client, self._state, self._activity, self._models = client, state, activity, models
        self._template, self._no_gpu = settings.template, no_gpu
        mounted = settings.claims_dir.glob("*") if settings.claims_dir else ()
        self._mounted_pvcs = frozenset(folder.name for folder in mounted)
        self._no_worse_since = math.inf

    def report(self) -> ProcessReport:
        client, states = self._client, self._models.states()
        # A ready process stays ready, so that a model that is added later cannot stop a rollout or a drain.
        if not self._state.is_ready and self._has_warmed_up(states):
            self._state.is_ready = True
            self._activity.record_ready()
        is_draining = self._state.is_draining
        return ProcessReport(
            client.stage,
            self._template,
            states,
            client.shm_domain,
            client.process,
            self._models.resolutions(),
            self._mounted_pvcs,
            accepts_work=self._state.is_ready and not is_draining,
            is_draining=is_draining,
            backpressured=frozenset(self._state.backpressured(time.monotonic())),
            no_gpu=self._no_gpu,
            last_death=self._activity.last_death,
        )

    def _has_warmed_up(self, states: Mapping[str, ModelState]) -> bool:
        """Return whether every pinned model has loaded, or has failed to load and no peer has it either."""
        revisions, now = self._state.revisions, time.monotonic()
        if not revisions.version or self._no_gpu:
            return False
        warmup = replicas.warmup_state(
            [each.id for each in revisions.pinned], states, self._client.peer_reports
        )
        is_no_worse = warmup is WarmupState.NO_WORSE_THAN_PEERS
        self._no_worse_since = min(self._no_worse_since, now) if is_no_worse else math.inf
        return warmup is WarmupState.WARM or now - self._no_worse_since >= PEER_WAIT_SECONDS


class Heartbeat:
    """The thread that keeps a stage process in touch with Redis, however long its batches take.

    Every second, and whenever `SharedState.heartbeat_due` is set, it sends a report, which renews the
    process's lease on its claimed items. The same Redis script finds the items that any process of this
    stage has lost, and reports them to their gateways. The thread then passes the registry and any load
    commands to `ModelManager`, and cleans up shared memory. An error is logged once, and never ends it.

    The main thread calls `start` and `stop`. The heartbeat thread is the only writer of the client's
    `shm_domain`, which changes if the shared-memory folder is deleted and made again.
    """

    def __init__(
        self,
        client: StageClient,
        transport: TensorTransport,
        state: SharedState,
        activity: ActivityRecorder,
        models: ModelManager[M],
        reporter: ProcessReporter,
    ) -> None:
        self._client, self._transport, self._state = client, transport, state
        self._activity, self._models, self._reporter = activity, models, reporter
        self._next_sweep_at, self._reported_models = 0.0, 0
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="heartbeat", daemon=True)

    def start(self) -> None:
        self._activity.record_start(self._client.shm_domain)
        self._thread.start()

    def stop(self) -> None:
        """End the thread, deregister the process, and remove the tensors that no stage will read."""
        self._stopping.set()
        self._state.heartbeat_due.set()
        self._thread.join()
        with contextlib.suppress(BrokerUnavailable):
            self._client.deregister()
            registry = self._client.read_registry()
            # A deleted pool leaves no process to clean up later, so the tensors of all its items go now.
            is_pool_deleted = registry and not PoolRevisions(self._client.pool, *registry).loadable
            self._transport.sweep(set if is_pool_deleted else self._client.finished_items)

    def _run(self) -> None:
        log_errors, due = SuppressAndLogOnce("the heartbeat"), self._state.heartbeat_due
        while not self._stopping.is_set():
            with log_errors:
                self._beat()
            time.sleep(MIN_INTERVAL_SECONDS)
            waited_from = time.monotonic()
            if due.wait(INTERVAL_SECONDS):
                delay = min(self._reported_models * DELAY_SECONDS_PER_MODEL, MAX_DELAY_SECONDS)
                self._stopping.wait(min(delay, waited_from + INTERVAL_SECONDS - time.monotonic()))
            due.clear()

    def _beat(self) -> None:
        state = self._state
        if state.revisions.version is None:  # The first report should say whether there is anything to load.
            self._read_registry()
        reply = self._client.heartbeat(report := self._reporter.report())
        self._reported_models = len(report.models)
        state.other_domains, state.has_older_stages = reply.other_domains, reply.has_older_stages
        self._activity.record_heartbeat(self._client.shm_domain, reply.has_work)
        if reply.registry_version != state.revisions.version:
            self._read_registry()
        self._models.sync(state.revisions, reply.commands)
        if time.monotonic() >= self._next_sweep_at:
            self._next_sweep_at = time.monotonic() + SWEEP_SECONDS
            if state.revisions.version:
                metrics.retain(state.revisions.model_names)
            self._transport.ensure_folder()
            self._client.shm_domain = self._transport.shm_domain
            self._transport.sweep(self._client.finished_items)

    def _read_registry(self) -> None:
        if registry := self._client.read_registry():
            self._state.revisions = PoolRevisions(self._client.pool, *registry)
