"""Carries each model's rollout from one plan to the next, and says which pools must run. It does no I/O."""

from collections.abc import Mapping

from batchyard.local.planner import LocalPlan, LocalPoolPlan
from batchyard.messages import RolloutEvidence, ServedModel
from batchyard.registry.planning import PoolId, has_lost_pool, uses_pool
from batchyard.registry.readiness import ReportsByPool, is_pending
from batchyard.registry.rollouts import Rollout


class LocalController:
    """The counterpart of the operator's `FleetController`. The main thread of `batchyard serve` owns it.

    It turns plans and reports into `entries`, the registry to publish, and `pools`, the pools to run. A pool
    that the plan has dropped stays in `pools` until `retire` is called, so that its items are still answered.
    """

    def __init__(self, plan: LocalPlan) -> None:
        self.entries: list[ServedModel] = []
        """The registry. Each change makes a new list, so a reader can compare by identity."""
        self.pools: dict[str, LocalPoolPlan] = {}
        self._rollouts: dict[str, Rollout] = {}
        self._unchecked: dict[str, dict[str, Rollout]] = {}
        """The rollouts that wait for a check, by pool and by the id of their draft."""
        self._updating: list[Rollout] = []
        self.set_plan(plan)

    def set_plan(self, plan: LocalPlan) -> None:
        self.plan = plan
        # A ModelPool stops serving when it leaves the plan. A dedicated pool serves until its model is out.
        dedicated = {name: pool for name, pool in self.pools.items() if not pool.shared}
        running = {name: PoolId(name, pool.shared) for name, pool in (dedicated | plan.pools).items()}
        rollouts = {}
        for model in plan.models:
            rollout = rollouts[model.name] = self._rollouts.get(model.name) or Rollout(model.name)
            if rollout.serving and has_lost_pool(rollout.serving.revision, running):
                rollout.abandon()
            rollout.declare(
                model.spec,
                source=model.source,
                custom_source=model.custom_source,
                obstacle=model.obstacle,
                keys=model.keys,
            )
        self._rollouts = rollouts
        self.pools |= plan.pools
        self._collect_entries()

    def observe(self, reports: ReportsByPool, evidence: Mapping[str, RolloutEvidence] | None = None) -> None:
        """Advance the pending rollouts. A model that is served, or not checked yet, costs nothing here."""
        checked = [
            drafts[id]
            for pool, drafts in self._unchecked.items()
            for id in {id for report in reports(pool) for id in report.checked}
            if id in drafts
        ]
        changes = [rollout.observe(reports, evidence) for rollout in (*checked, *self._updating)]
        if any(changes):
            self._collect_entries()

    def unused_pools(self) -> list[str]:
        """Return the pools that neither the plan nor the registry names. Retire each once it is empty."""
        dropped = [name for name in self.pools if name not in self.plan.pools]
        return [name for name in dropped if not self._is_used_by_its_model(name)]

    def retire(self, pool: str) -> None:
        del self.pools[pool]

    def _is_used_by_its_model(self, pool: str) -> bool:
        return pool in self._rollouts and uses_pool(self._rollouts[pool].entry, pool)

    def _collect_entries(self) -> None:
        self.entries = [rollout.entry for rollout in self._rollouts.values()]
        self._updating = [each for each in self._rollouts.values() if each.update and is_pending(each.entry)]
        self._unchecked = {}
        for rollout in self._rollouts.values():
            if draft := rollout.entry.draft:
                self._unchecked.setdefault(draft.pool, {})[draft.id] = rollout
