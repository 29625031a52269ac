"""Follows a plan: which revisions are served, and which pools must run for that. No I/O lives here."""

from batchyard.local.planner import LocalPlan, LocalPoolPlan
from batchyard.messages import ServedModel
from batchyard.registry.rollouts import ReportsByPool, Rollout, is_pending


class LocalController:
    def __init__(self, plan: LocalPlan) -> None:
        self.entries: list[ServedModel] = []
        """The registry. It is a new list after each change, and the same one until then."""
        self.pools: dict[str, LocalPoolPlan] = {}
        """Those that should run: the plan's, and those that it has dropped until they are retired."""
        self._rollouts: dict[str, Rollout] = {}
        self._pending: list[Rollout] = []
        self.follow(plan)

    def follow(self, plan: LocalPlan) -> None:
        self.plan = plan
        rollouts = {
            model.name: self._rollouts.get(model.name) or Rollout(model.name) for model in plan.models
        }
        for model in plan.models:
            rollout = rollouts[model.name]
            if rollout.serving and self._has_lost(model.name, rollout.serving.revision.pool):
                rollout.abandon()
            rollout.declare(model.spec, source=model.source, obstacle=model.obstacle, keys=model.keys)
        self._rollouts = rollouts
        self.pools |= plan.pools
        self._take_stock()

    def observe(self, reports: ReportsByPool) -> None:
        """Costs nothing for a model whose latest spec is served."""
        changes = [rollout.observe(reports) for rollout in self._pending]
        if any(changes):
            self._take_stock()

    def spare_pools(self) -> list[str]:
        """Those that neither the plan nor the registry names. Retire each when its last item has left."""
        dropped = [name for name in self.pools if name not in self.plan.pools]
        return [name for name in dropped if not self._serves_its_model(name)]

    def retire(self, pool: str) -> None:
        del self.pools[pool]

    def _has_lost(self, model: str, pool: str) -> bool:
        """A model keeps a pool of its own until it has moved out. A `ModelPool` goes when it is removed."""
        if planned := self.plan.pools.get(pool):
            return not planned.shared and pool != model
        return self.pools[pool].shared

    def _serves_its_model(self, pool: str) -> bool:
        rollout = self._rollouts.get(pool)
        return bool(rollout and rollout.serving and rollout.serving.revision.pool == pool)

    def _take_stock(self) -> None:
        self.entries = [rollout.entry for rollout in self._rollouts.values()]
        self._pending = [each for each in self._rollouts.values() if is_pending(each.entry)]
