"""One pass over the namespace. Start reading the operator at `Reconciler.reconcile`."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from batchyard.broker.control_client import ControlClient
from batchyard.messages import PoolSnapshot
from batchyard.telemetry.logs import SuppressAndLogOnce
from batchyard_operator import metrics
from batchyard_operator.controllers.fleet import FleetController
from batchyard_operator.controllers.pool import PoolController
from batchyard_operator.kube.cache import ObjectCache
from batchyard_operator.kube.client import KubeClient
from batchyard_operator.kube.events import EventRecorder
from batchyard_operator.kube.objects import Kind
from batchyard_operator.kube.secret_poller import SecretPoller
from batchyard_operator.planning import planner
from batchyard_operator.planning.parsing import SpecParser
from batchyard_operator.settings import OperatorSettings
from batchyard_operator.status import serialization
from batchyard_operator.status.writer import StatusWriter

RESYNC_SECONDS = 30.0
"""Between two readings of everything, in case a watch has missed an event."""
WRITE_SECONDS = 0.3
"""How long one pass goes on writing statuses, and then Events."""


class Reconciler:
    def __init__(
        self,
        settings: OperatorSettings,
        cluster: KubeClient,
        control: ControlClient,
        keyring: SecretPoller,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._control, self._keyring, self._clock = control, keyring, clock
        self.namespace, self.steps = ObjectCache(cluster), StepRunner(clock)
        self._declarations = SpecParser(settings.pool_defaults)
        self._events = EventRecorder(cluster, settings.namespace)
        self._outbox = StatusWriter(cluster, self._events)
        self._fleet = FleetController(
            partial(PoolController, cluster, self.namespace, self._events, settings)
        )
        self._resync_at = clock()

    def reconcile(self, now: float) -> None:
        """A step that fails is tried again at the next pass. While nothing changes, each does very little."""
        step = self.steps.step
        with step("reading the namespace") as reading:
            self._read(now)
        with step("reading the pools' counts"):
            self._survey(now)
        with step("publishing the registry") as publishing:
            self._publish()
        if reading.error is not None:
            return  # What was last read is good enough to fill a Redis that restarts, but not to act on.
        for name, pool in self._fleet.pools.items():
            with step(f"arranging the pods of the pool {name}"):
                pool.arrange(now)
            with step(f"deploying the pool {name}"):
                if pool.plan.retiring and publishing.error is None and self._is_drained(name):
                    pool.remove()
                else:
                    pool.deploy(self._fleet.awaited.get(name, set()), now)
        with step("writing statuses"):
            self._write_statuses()
        with step("counting the stalled resources"):
            self._count_stalled()
        with step("writing Events"):
            self._write_events()

    @property
    def is_busy(self) -> bool:
        """Another pass has work to do, though no event may announce it."""
        return bool(self._outbox or self._events or self._fleet.is_expecting)

    def _read(self, now: float) -> None:
        """Reads the objects that have changed, and makes a new plan if they bear on it."""
        due, self._resync_at = self._resync_at, now  # which stands if this fails: the events are then lost
        everything = now >= due
        self.namespace.refresh(everything=everything)
        if everything:
            self._fleet.retry_statuses()
        if self.namespace.changed:
            self._replan()
            self.namespace.changed = False
        self._resync_at = now + RESYNC_SECONDS if everything else due

    def _replan(self) -> None:
        namespace = self.namespace
        plan = planner.make(
            self._declarations.of_models(namespace.models.values()),
            self._declarations.of_pools(namespace.pools.values()),
            planner.RelatedObjects(namespace.deployments, namespace.claims, namespace.config_maps),
        )
        self._keyring.follow({each.secret for each in plan.models if each.secret})
        self._fleet.follow(plan, self._keyring.keys)
        self._outbox.keep(plan.uids)

    def _survey(self, now: float) -> None:
        """One failure stands for the pass, lest every pool wait out a timeout."""
        surveys: dict[str, PoolSnapshot] = {}
        try:
            for name in self._fleet.pools:
                surveys[name] = self._control.pool_snapshot(name)
        finally:
            for name, pool in self._fleet.pools.items():
                pool.observe(surveys.get(name), now)

    def _publish(self) -> None:
        """Moves each rollout on, and writes the registry if it differs: Redis may have restarted empty."""
        if not self._fleet.has_plan:
            return  # Until the first listing, an empty registry would take every model away.
        # Here, and not only with a plan: a key must be revoked even while the namespace cannot be read.
        self._fleet.rekey(self._keyring.keys)
        self._fleet.advance()
        files = {each.source: each.files for each in self.namespace.config_maps.values()}
        self._control.publish(self._fleet.entries, files)

    def _is_drained(self, pool: str) -> bool:
        if self._fleet.is_addressed(pool):
            return False
        # Asked afresh: items may have been admitted between this pass's survey and its publication.
        return self._control.pool_snapshot(pool).is_empty

    def _write_statuses(self) -> None:
        for resource, verdict, fields in self._fleet.judge():
            self._outbox.put(resource, verdict, fields)
        end = self._clock() + WRITE_SECONDS
        while self._outbox and (now := self._clock()) < end:
            self._outbox.send(now)

    def _count_stalled(self) -> None:
        """By the statuses as they are stored, so that the count agrees with kubectl."""
        for kind, resources in ((Kind.MODEL, self.namespace.models), (Kind.POOL, self.namespace.pools)):
            stalled = [each for each in resources.values() if serialization.stored_stall(each)]
            metrics.STALLED.labels(kind.title).set(len(stalled))

    def _write_events(self) -> None:
        """Only one a pass while statuses wait, since those are what others wait for."""
        end = self._clock() + WRITE_SECONDS
        while self._events and self._clock() < end:
            self._events.send()
            if self._outbox:
                break


class StepRunner:
    """A failure is logged once, however many passes it lasts, and so is its end."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self.last_ended = clock()
        """When a step last came to its end, good or bad."""
        self.failed: dict[str, SuppressAndLogOnce] = {}
        """Those of this pass."""
        self._failed_before: dict[str, SuppressAndLogOnce] = {}

    def begin_pass(self) -> None:
        self._failed_before, self.failed = self.failed, {}

    @contextmanager
    def step(self, what: str) -> Iterator[SuppressAndLogOnce]:
        """Swallows the block's exception. Afterwards, what it yielded has the `error`."""
        trouble = self._failed_before.get(what) or SuppressAndLogOnce(what)
        with trouble:
            yield trouble
        if trouble.error is not None:
            self.failed[what] = trouble
        self.last_ended = self._clock()
