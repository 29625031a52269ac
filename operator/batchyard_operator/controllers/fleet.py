"""Holds the controllers of all models and pools, and carries them from one plan to the next."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping

from batchyard.messages import RolloutEvidence, ServedModel, Stage
from batchyard.registry.planning import uses_pool
from batchyard.registry.readiness import is_in_progress
from batchyard.resources.specs import pvc_of
from batchyard_operator.controllers.model import ModelController
from batchyard_operator.controllers.pool import PoolController
from batchyard_operator.kube.objects import CustomResource, SecretKeys, stored_serving
from batchyard_operator.planning.planner import NamespacePlan, PoolPlan
from batchyard_operator.status import rules
from batchyard_operator.status.observer import PoolState
from batchyard_operator.status.rollout import RolloutEvent
from batchyard_operator.status.serialization import stored_update
from batchyard_operator.status.writer import StatusUpdate


class FleetController:
    """Creates and drops the controllers as the plan changes, and passes state between them.

    Models need their pool's state in order to advance their rollouts and derive their statuses. Pools need to
    know which PVCs their models use, and which stages an update needs awake. A model's status is derived
    again only when the model or its pool has changed, so an idle pass is cheap even with a thousand models.
    """

    def __init__(self, new_pool: Callable[[PoolPlan], PoolController]) -> None:
        self._new_pool = new_pool
        self.has_plan = False
        self.pools: dict[str, PoolController] = {}
        """The controllers of the running pools, by name."""
        self.stages_needed: dict[str, set[Stage]] = {}
        """The stages of each pool that a pending update needs, and that must not be scaled to zero."""
        self._plan = NamespacePlan([], [])
        self._models: dict[str, ModelController] = {}
        """The controllers of the models, by uid."""
        self._keys: Mapping[str, SecretKeys] = {}
        # These are the plan and the pools' states from which statuses were last derived.
        self._reported_plan = self._plan
        self._reported_states: dict[str, PoolState] = {}

    @property
    def entries(self) -> list[ServedModel]:
        """The registry to publish."""
        return [model.entry for model in self._models.values() if not model.plan.lost_name]

    @property
    def expects_progress(self) -> bool:
        """Whether a rollout is waiting for running pods to report, or an autoscaler for a short delay."""
        if any(pool.has_pending_decision for pool in self.pools.values()):
            return True
        alive = {name for name, state in self._reported_states.items() if state.reports}
        return any(
            is_in_progress(model.entry) and model.plan.pool in alive for model in self._models.values()
        )

    def may_receive_items(self, pool: str) -> bool:
        """Return whether gateways may still send items to a dedicated pool that is retiring.

        The stored status counts too, because a new operator would publish the revision that it records.
        """
        owner = self.pools[pool].plan.owner
        stored = stored_serving(owner.status)
        return uses_pool(self._models[owner.meta.uid].entry, pool) or bool(
            stored and stored.revision.pool == pool
        )

    def set_plan(self, plan: NamespacePlan, keys: Mapping[str, SecretKeys]) -> None:
        running = {pool.owner.name: pool for pool in plan.pools if pool.runs}
        running_ids = {name: pool.id for name, pool in running.items()}
        models = {}
        for model_plan in plan.models:
            uid = model_plan.resource.meta.uid
            models[uid] = self._models.get(uid) or ModelController(model_plan)
            models[uid].set_plan(model_plan, running_ids, keys)
        self._plan, self._models, self._keys, self.has_plan = plan, models, keys, True
        for name in self.pools.keys() - running.keys():
            self.pools[name].remove_metrics()
        self.pools = {name: self.pools.get(name) or self._new_pool(pool) for name, pool in running.items()}
        self._update_pools()

    def adopt_promotions(self, published: Mapping[str, str | None]) -> None:
        """Resume each stored update again, given the names of the revisions that serve in Redis's registry.

        A promotion is published before it is stored. If the last operator stopped in between, its statuses
        alone would bring back the old revision, for as long as a whole new rollout takes.
        """
        for uid, model in self._models.items():
            if stored_update(model.plan.resource.status):
                self._models[uid] = ModelController(model.plan, published.get(model.plan.resource.name))
        self.set_plan(self._plan, self._keys)

    def update_keys(self, keys: Mapping[str, SecretKeys]) -> None:
        if keys is not self._keys:
            for model in self._models.values():
                model.update_keys(keys)
            self._keys = keys

    def advance_rollouts(self, evidence: Mapping[str, RolloutEvidence]) -> None:
        """Advance each model's rollout as far as its pool's reports and the gateways' evidence allow."""
        states = self._pool_states()
        changes = [model.advance_rollout(states, evidence) for model in self._models.values()]
        if any(changes):
            self._update_pools()  # A cutover may have left a PVC unused.
        self.stages_needed = {}
        for model in self._models.values():
            if stages := model.stages_needed:
                self.stages_needed.setdefault(model.plan.pool, set()).update(stages)

    def report_rollouts(
        self, evidence: Mapping[str, RolloutEvidence], now: float
    ) -> list[tuple[CustomResource, RolloutEvent]]:
        """Bring the progress that each status shows up to date, and return the Events that are due."""
        return [
            (model.plan.resource, event)
            for model in self._models.values()
            for event in model.report_rollout(evidence, now)
        ]

    def status_updates(self) -> Iterator[StatusUpdate]:
        """Derive the status of each resource whose status may have changed since the last call."""
        states = self._pool_states()
        changed = {name for name, state in states.items() if state != self._reported_states.get(name)}
        for model in self._models.values():
            if model.status_is_stale or model.plan.pool in changed or model.entry.pool in changed:
                yield StatusUpdate(model.plan.resource, *model.derive_status(states))
        if changed or self._plan is not self._reported_plan:
            yield from self._pool_status_updates(states)
        self._reported_states, self._reported_plan = states, self._plan

    def _pool_status_updates(self, states: Mapping[str, PoolState]) -> Iterator[StatusUpdate]:
        model_counts = Counter(model.spec.pool for model in self._plan.models)
        for pool in self._plan.pools:
            if pool.id.shared:
                condition = pool.obstacle or rules.pool_condition(states[pool.owner.name])
                yield StatusUpdate(pool.owner, condition, {"models": model_counts[pool.owner.name]})

    def _update_pools(self) -> None:
        """Give each running pool its plan, and the PVCs that hold its models' sources."""
        used_pvcs = defaultdict[str, set[str]](set)
        for model in self._models.values():
            for revision in model.entry.revisions:
                used_pvcs[revision.pool].update(filter(None, map(pvc_of, revision.sources)))
        for pool in self._plan.pools:
            if pool.runs:
                self.pools[pool.owner.name].set_plan(pool, frozenset(used_pvcs[pool.owner.name]))

    def _pool_states(self) -> dict[str, PoolState]:
        return {name: pool.state() for name, pool in self.pools.items()}
