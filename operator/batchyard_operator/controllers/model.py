"""Takes one model from its plan to its registry entry and its status. It does no I/O."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from batchyard.messages import ProcessReport, RolloutCounts, RolloutEvidence, RolloutPhase, ServedModel, Stage
from batchyard.registry.candidates import PendingUpdate
from batchyard.registry.planning import PoolId, has_lost_pool
from batchyard.registry.readiness import is_in_progress, load_failure
from batchyard.registry.rollouts import Rollout
from batchyard_operator.kube.objects import Json, SecretKeys, stored_serving
from batchyard_operator.planning.planner import ModelPlan
from batchyard_operator.status import rules
from batchyard_operator.status.conditions import (
    ASLEEP,
    LOAD_FAILED,
    RUNNING_EXAMPLES,
    SOURCE_FAILED,
    Condition,
    ConditionType,
)
from batchyard_operator.status.observer import PoolState
from batchyard_operator.status.rollout import RolloutEvent, RolloutReporter
from batchyard_operator.status.serialization import (
    rollout_fields,
    stored_progress,
    stored_resolved,
    stored_stalled_condition,
    stored_update,
)


class ModelController:
    """Drives the `Rollout` of one InferenceModel, and derives that resource's status.

    It resumes from the stored status, so a new operator serves the same revision, goes on with the same
    test, and reports the same rejection or failed check or load. Call `set_plan` before anything else.
    """

    def __init__(self, plan: ModelPlan, published: str | None = None) -> None:
        """`published` names the revision that serves in the registry which an earlier operator has left."""
        stored = plan.resource.status
        serving, update = stored_serving(stored), stored_update(stored)
        self._reporter = RolloutReporter(update, stored_progress(stored))
        if update and update.record.name == published:
            # That operator stopped before it stored the promotion.
            serving, update = update.record, None
        self.plan = plan
        self.status_is_stale = True
        """Whether the status may have changed for a reason other than the state of the model's pool."""
        self._rollout = Rollout(plan.resource.name, stored_resolved(stored), serving, update)
        self._judged: tuple[PendingUpdate, RolloutCounts] | None = None
        """The update in live traffic and the counts that it was last judged by."""
        self._released_id = update.id if update and update.phase is RolloutPhase.TRAFFIC else None
        """The candidate that no longer waits for the dedicated pool's new pods."""
        self._held: tuple[ServedModel, ServedModel] | None = None
        """While one does wait: the rollout's entry, and the entry that is published in its place."""
        self._keys: SecretKeys | None = None
        stall = stored_stalled_condition(plan.resource)
        self._inherited_failure = stall if stall and stall.reason in (SOURCE_FAILED, LOAD_FAILED) else None
        """The failed check or load that the previous operator reported, until the pods have answered."""

    @property
    def entry(self) -> ServedModel:
        entry = self._rollout.entry
        return self._held[1] if self._held and self._held[0] is entry else entry

    @property
    def stages_needed(self) -> set[Stage]:
        """The stages that a pending update needs awake. Retrying a failed check needs only preprocess."""
        if is_in_progress(self.entry):
            return set(Stage)
        return {Stage.PREPROCESS} if self.entry.draft else set()

    def set_plan(
        self, plan: ModelPlan, running_pools: Mapping[str, PoolId], secrets: Mapping[str, SecretKeys]
    ) -> None:
        old, self.plan = self.plan, plan
        if _declaration(old) != _declaration(plan):
            self._inherited_failure, self.status_is_stale = None, True
        self.status_is_stale |= old.resource is not plan.resource
        serving = self._rollout.serving
        if serving and (plan.lost_name or has_lost_pool(serving.revision, running_pools)):
            self._rollout.abandon()
            self.status_is_stale = True
        self._declare_rollout(self._own_keys(secrets))

    def update_keys(self, secrets: Mapping[str, SecretKeys]) -> None:
        if (keys := self._own_keys(secrets)) != self._keys:
            self._declare_rollout(keys)

    def advance_rollout(
        self, pools: Mapping[str, PoolState], evidence: Mapping[str, RolloutEvidence]
    ) -> bool:
        """Pass the reports and the evidence to the rollout, and return whether the registry entry changed."""
        before = self.entry
        if self._may_advance(evidence):
            self._rollout.observe(lambda name: self._usable_reports(name, pools[name]), evidence)
        self._hold_for_new_pods(pools)
        changed = self.entry is not before
        self.status_is_stale |= changed
        return changed

    def report_rollout(self, evidence: Mapping[str, RolloutEvidence], now: float) -> Sequence[RolloutEvent]:
        """Bring the progress that the status shows up to date, and return the Events that are due."""
        before = self._reporter.progress
        if not (before or self._rollout.update):
            return ()
        entry = self.entry
        is_loading = entry.draft or (entry.candidate and entry.candidate.phase is RolloutPhase.LOADING)
        if self._inherited_failure and is_loading and not entry.error:
            return ()  # The stored progress stays for as long as the stored condition does.
        events = self._reporter.observe(entry, evidence, now)
        self.status_is_stale |= self._reporter.progress is not before
        return events

    def derive_status(self, pools: Mapping[str, PoolState]) -> tuple[Condition, Json]:
        """Return the model's condition, and the other fields of its status.

        A Secret with no usable key outranks an obstacle in the plan, which outranks what the pool says.
        """
        self.status_is_stale = False
        plan, entry, progress = self.plan, self.entry, self._reporter.progress
        if plan.obstacle:
            condition = rules.with_serving_revision(plan.obstacle, entry)
        elif progress and rules.has_candidate_condition(entry):
            self._inherited_failure = None
            condition = rules.candidate_condition(
                entry, progress, pools[plan.pool], pools[entry.pool], dedicated=not plan.spec.pool
            )
        else:
            pool = pools[plan.pool]
            observed = rules.model_condition(
                entry, pool, dedicated=not plan.spec.pool, pvc=self._unmounted_pvc(pool)
            )
            condition = self._remembered_failure(observed) or observed
        if plan.secret and self._keys:
            condition = rules.with_api_keys(condition, plan.secret, self._keys.error)
        return condition, rollout_fields(self._rollout, progress)

    def _may_advance(self, evidence: Mapping[str, RolloutEvidence]) -> bool:
        """Return False for a candidate in live traffic that has no new counts. It may wait for days."""
        update = self._rollout.update
        if update is None or update.phase is not RolloutPhase.TRAFFIC:
            return True
        if (found := evidence.get(update.id)) is None:
            return False
        before, self._judged = self._judged, (update, found.counts)
        return self._judged != before

    def _hold_for_new_pods(self, pools: Mapping[str, PoolState]) -> None:
        """Publish a new candidate as still loading while its dedicated pool's pods are being replaced.

        The same edit may have given the pool a package or a variable that the candidate needs, and a test
        that failed on an old pod would be final.
        """
        entry = self._rollout.entry
        candidate = entry.candidate
        if candidate is None or candidate.phase in (RolloutPhase.LOADING, RolloutPhase.REJECTED):
            self._released_id = self._held = None
        elif candidate.id == self._released_id or not self._expects_new_pods(pools[self.plan.pool]):
            self._released_id, self._held = candidate.id, None
        elif self.entry is entry:
            self._held = entry, replace(entry, candidate=replace(candidate, phase=RolloutPhase.LOADING))

    def _expects_new_pods(self, pool: PoolState) -> bool:
        """Return whether the dedicated pool's old pods will go by themselves.

        They stay if the new ones cannot start. They also stay until the cutover if the new ones cannot load
        the serving revision, as after an edit that upgrades a library together with the model.
        """
        if self.plan.spec.pool or not pool.is_replacing_pods:
            return False
        serving = self._rollout.entry.revision
        return not (serving and load_failure(serving, pool.up_to_date_reports))

    def _remembered_failure(self, observed: Condition) -> Condition | None:
        """Return a stored failure that still holds, although no pod is reporting it now."""
        if observed.reason == ASLEEP.reason:
            stall = stored_stalled_condition(self.plan.resource)
            if stall and stall.reason == LOAD_FAILED:  # Scaling to zero has not fixed the load.
                return stall
        # A new operator retries a failed update. That update counts as failed until the pods have answered.
        if observed.type is not ConditionType.RECONCILING or observed.reason == RUNNING_EXAMPLES:
            self._inherited_failure = None
        return self._inherited_failure

    def _own_keys(self, secrets: Mapping[str, SecretKeys]) -> SecretKeys | None:
        name = self.plan.secret
        return (secrets.get(name) or SecretKeys.unread(name)) if name else None

    def _declare_rollout(self, keys: SecretKeys | None) -> None:
        plan = self.plan
        self.status_is_stale |= keys != self._keys
        self._keys = keys
        obstacle = plan.obstacle.message if plan.obstacle else None
        self._rollout.declare(
            plan.spec,
            source=plan.source,
            custom_source=plan.custom_source,
            obstacle=obstacle,
            keys=keys.digests if keys else None,
        )

    def _usable_reports(self, name: str, pool: PoolState) -> Sequence[ProcessReport]:
        """Return no reports until every pod mounts the sources' PVCs, since any pod may get a request."""
        return () if name == self.plan.pool and self._unmounted_pvc(pool) else pool.reports

    def _unmounted_pvc(self, pool: PoolState) -> str | None:
        return next((pvc for pvc in self.plan.spec.pvcs if pvc not in pool.mounted_pvcs), None)


def _declaration(plan: ModelPlan) -> tuple[object, ...]:
    return plan.spec, plan.source, plan.custom_source, plan.obstacle
