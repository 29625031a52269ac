"""One reconcile pass over the whole namespace. Start reading the operator at `Reconciler.reconcile`."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from batchyard.broker.control_client import ControlClient
from batchyard.errors import describe
from batchyard.messages import PoolSnapshot, RolloutEvidence
from batchyard.telemetry.logs import SuppressAndLogOnce
from batchyard_operator import metrics
from batchyard_operator.controllers.fleet import FleetController
from batchyard_operator.controllers.pool import PoolController
from batchyard_operator.kube.cache import ObjectCache
from batchyard_operator.kube.client import KubeClient
from batchyard_operator.kube.election import LeaderElection
from batchyard_operator.kube.events import EventRecorder
from batchyard_operator.kube.objects import Kind
from batchyard_operator.kube.secret_poller import SecretPoller
from batchyard_operator.planning.parsing import SpecParser
from batchyard_operator.planning.planner import RelatedObjects, make_plan
from batchyard_operator.settings import OperatorSettings
from batchyard_operator.status.serialization import stored_stalled_condition
from batchyard_operator.status.writer import StatusWriter

RESYNC_SECONDS = 30.0
"""How often every object is read again, in case a watch has missed an event."""
WRITE_SECONDS = 0.3
"""How long one pass may spend on writing statuses, and then again on writing Events.

A pass whose other steps took longer may write for as long as those took. They take time in proportion to the
number of models, so with a fixed allowance the time to write all statuses would be quadratic.
"""
MAX_WRITE_SECONDS = 2.0


class Reconciler:
    """Brings the registry, the Deployments and the statuses into line with the resources.

    One pass covers the whole namespace, because models compete for names and share pools. A pass acts on the
    current state and not on events, so a missed event or a restart loses nothing. It does very little while
    nothing changes. The loop thread owns the reconciler and everything that it creates.
    """

    def __init__(
        self,
        settings: OperatorSettings,
        kube: KubeClient,
        control: ControlClient,
        secret_poller: SecretPoller,
        election: LeaderElection,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._control, self._secret_poller, self._clock = control, secret_poller, clock
        self.election = election
        self.cache, self.steps = ObjectCache(kube), StepRunner(clock)
        self._spec_parser = SpecParser(settings.pool_defaults)
        self._events = EventRecorder(kube, settings.namespace)
        self._status_writer = StatusWriter(kube, self._events, clock)
        self._fleet = FleetController(partial(PoolController, kube, self.cache, self._events, settings))
        self._resync_at = clock()
        self._has_adopted_promotions = False

    def reconcile(self, now: float) -> None:
        """Run one pass. A step that fails is tried again in the next pass.

        If the namespace cannot be read or the Lease has run out, the pass ends after publishing. No other
        failure stops it.
        """
        step, started = self.steps.step, self._clock()
        with step("reading the namespace") as reading:
            self._refresh_plan(now)
        evidence: dict[str, RolloutEvidence] = {}  # With none, no candidate is promoted or rejected.
        with step("reading the pools' counts"):
            self._observe_pools(now)
            evidence = self._control.evidence()
        with step("publishing the registry") as publishing:
            self._publish_registry(evidence, now)
        if reading.error is not None:
            return  # A stale cache is good enough to refill a Redis that has restarted, but not to act on.
        for name, pool in self._fleet.pools.items():
            if not self.election.is_leader():
                break
            with step(f"arranging the pods of the pool {name}"):
                pool.reconcile_placement(now)
            with step(f"deploying the pool {name}"):
                if pool.plan.is_retiring and publishing.error is None and self._is_drained(name):
                    pool.delete_objects()
                else:
                    pool.reconcile_deployments(self._fleet.stages_needed.get(name, set()), now)
        if not self.election.is_leader():
            return
        with step("writing statuses"):
            self._write_statuses(started)
        with step("counting the stalled resources"):
            self._count_stalled()
        with step("writing Events"):
            self._write_events(started)

    @property
    def is_busy(self) -> bool:
        """Whether the next pass has work to do that no watch event would announce."""
        return self._status_writer.has_pending or self._events.has_pending or self._fleet.expects_progress

    def _refresh_plan(self, now: float) -> None:
        """Read the objects that have changed, and make a new plan if it depends on any of them."""
        # If this method raises, the stale marks are lost, so the next pass is set to resync until it returns.
        due, self._resync_at = self._resync_at, now
        resync = now >= due
        self.cache.refresh(resync=resync)
        if self.cache.plan_is_stale:
            self._replan()
            self.cache.plan_is_stale = False
        self._resync_at = now + RESYNC_SECONDS if resync else due

    def _replan(self) -> None:
        cache = self.cache
        plan = make_plan(
            self._spec_parser.parse_models(cache.models.values()),
            self._spec_parser.parse_pools(cache.pools.values()),
            RelatedObjects(cache.deployments, cache.pvcs, cache.config_maps),
        )
        self._secret_poller.track({model.secret for model in plan.models if model.secret})
        self._fleet.set_plan(plan, self._secret_poller.keys)
        self._status_writer.retain(plan.uids)

    def _observe_pools(self, now: float) -> None:
        """Give each pool its snapshot from Redis.

        After one failure the remaining pools get no snapshot, so that they do not each wait for a timeout.
        """
        snapshots: dict[str, PoolSnapshot] = {}
        redis_error = ""
        try:
            for name in self._fleet.pools:
                snapshots[name] = self._control.pool_snapshot(name)
        except Exception as error:
            redis_error = describe(error)
            raise
        finally:
            for name, pool in self._fleet.pools.items():
                pool.observe(snapshots.get(name), redis_error, now)

    def _publish_registry(self, evidence: Mapping[str, RolloutEvidence], now: float) -> None:
        """Advance each rollout, and write the registry if Redis's differs. Redis may have restarted empty."""
        if not self._fleet.has_plan:
            return  # Before the first listing, an empty registry would take every model away.
        # Keys are updated in every pass, so that one is revoked even while the namespace cannot be read.
        self._fleet.update_keys(self._secret_poller.keys)
        if not self._has_adopted_promotions:
            self._fleet.adopt_promotions(self._control.serving_names())
            self._has_adopted_promotions = True
        self._fleet.advance_rollouts(evidence)
        for resource, event in self._fleet.report_rollouts(evidence, now):
            self._events.record(resource, event.reason, event.message, warning=event.is_warning)
        files = {config_map.source: config_map.files for config_map in self.cache.config_maps.values()}
        # Without the Lease, this operator cannot know whether another one leads, so it overwrites no other's.
        self._control.publish(self._fleet.entries, files, yield_to_others=not self.election.is_leader())

    def _is_drained(self, pool: str) -> bool:
        if self._fleet.may_receive_items(pool):
            return False
        # The counts are read again, since items may have arrived between the snapshot and the publication.
        return self._control.pool_snapshot(pool).is_empty

    def _write_statuses(self, pass_started: float) -> None:
        for update in self._fleet.status_updates():
            self._status_writer.enqueue(update)
        deadline = self._clock() + self._write_allowance(pass_started)
        while self._status_writer.has_pending and self._clock() < deadline and self.election.is_leader():
            self._status_writer.write_newest()

    def _write_allowance(self, pass_started: float) -> float:
        return min(max(self._clock() - pass_started, WRITE_SECONDS), MAX_WRITE_SECONDS)

    def _count_stalled(self) -> None:
        """Set the metric from the stored statuses, so that it agrees with kubectl."""
        for kind, resources in ((Kind.MODEL, self.cache.models), (Kind.POOL, self.cache.pools)):
            stalled = [each for each in resources.values() if stored_stalled_condition(each)]
            metrics.STALLED.labels(kind.title).set(len(stalled))

    def _write_events(self, pass_started: float) -> None:
        """Write the queued Events, but only one if statuses are waiting, because users wait for those."""
        deadline = self._clock() + self._write_allowance(pass_started)
        while self._events.has_pending and self._clock() < deadline and self.election.is_leader():
            self._events.write_oldest()
            if self._status_writer.has_pending:
                break


class StepRunner:
    """Catches the error of each step of a pass. It logs a failure once, and logs again when the step works.

    Only the loop thread writes here. The liveness probe reads `last_ended_at`, a float that needs no lock.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self.last_ended_at = clock()
        """When a step last ended, with or without an error."""
        self.failed: dict[str, SuppressAndLogOnce] = {}
        """The steps that have failed in this pass."""
        self._failed_last_pass: dict[str, SuppressAndLogOnce] = {}

    def begin_pass(self) -> None:
        self._failed_last_pass, self.failed = self.failed, {}

    @contextmanager
    def step(self, description: str) -> Iterator[SuppressAndLogOnce]:
        """Suppress the block's exception. After the block, the yielded object's `error` describes it."""
        outcome = self._failed_last_pass.get(description) or SuppressAndLogOnce(description)
        with outcome:
            yield outcome
        if outcome.error is not None:
            self.failed[description] = outcome
        self.last_ended_at = self._clock()
