"""The models and pools that the operator follows, from one plan to the next."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping

from batchyard.messages import ServedModel, Stage
from batchyard.registry.rollouts import is_in_progress
from batchyard.resources.specs import pvc_of
from batchyard_operator.controllers.model import ModelController
from batchyard_operator.controllers.pool import PoolController
from batchyard_operator.kube.objects import SERVING, CustomResource, Json, Kind, SecretKeys, stored_serving
from batchyard_operator.planning.planner import NamespacePlan, PoolPlan
from batchyard_operator.status import rules
from batchyard_operator.status.rules import Condition, PoolState

Judgement = tuple[CustomResource, Condition, Json]
"""A resource, how it stands, and the other fields of its status."""


class FleetController:
    def __init__(self, new_pool: Callable[[PoolPlan], PoolController]) -> None:
        self._new_pool = new_pool
        self.has_plan = False
        self.pools: dict[str, PoolController] = {}
        """Those that run."""
        self.awaited: dict[str, set[Stage]] = {}
        """By pool, the stages that updates wait for."""
        self._plan = NamespacePlan([], [])
        self._models: dict[str, ModelController] = {}
        """By uid."""
        self._keys: Mapping[str, SecretKeys] = {}
        self._judged_plan = self._plan
        self._judged_views: dict[str, PoolState] = {}

    @property
    def entries(self) -> list[ServedModel]:
        """The registry."""
        return [model.entry for model in self._models.values() if not model.plan.outranked]

    @property
    def is_expecting(self) -> bool:
        """Something waits for word from running pods, or for a moment to pass."""
        if any(pool.is_in_a_hurry for pool in self.pools.values()):
            return True
        alive = {name for name, view in self._judged_views.items() if view.reports}
        return any(
            is_in_progress(model.entry) and model.plan.pool in alive for model in self._models.values()
        )

    def is_addressed(self, pool: str) -> bool:
        """Whether a gateway would send items to a model's own pool, now or under a new operator."""
        owner = self.pools[pool].plan.owner
        stored = stored_serving(owner.status)
        revisions = self._models[owner.stamp.uid].entry.revisions + ([stored.revision] if stored else [])
        return any(each.pool == pool for each in revisions)

    def follow(self, plan: NamespacePlan, keys: Mapping[str, SecretKeys]) -> None:
        running = {each.owner.name: each for each in plan.pools if each.runs}
        models = {}
        for each in plan.models:
            uid = each.resource.stamp.uid
            models[uid] = self._models.get(uid) or ModelController(each)
            models[uid].declare(each, running, keys)
        self._plan, self._models, self._keys, self.has_plan = plan, models, keys, True
        for name in self.pools.keys() - running.keys():
            self.pools[name].forget()
        self.pools = {name: self.pools.get(name) or self._new_pool(each) for name, each in running.items()}
        self._declare_pools()

    def rekey(self, keys: Mapping[str, SecretKeys]) -> None:
        if keys is not self._keys:
            for model in self._models.values():
                model.rekey(keys)
            self._keys = keys

    def advance(self) -> None:
        """Moves each model's rollout on, as far as its pool's reports allow."""
        views = self._views()
        changes = [model.advance(views) for model in self._models.values()]
        if any(changes):
            self._declare_pools()  # a claim may have fallen out of use
        self.awaited = {}
        for model in self._models.values():
            if stages := model.waits_for:
                self.awaited.setdefault(model.plan.pool, set()).update(stages)

    def judge(self) -> Iterator[Judgement]:
        """Only the resources that may have a new status."""
        views = self._views()
        changed = {name for name, view in views.items() if view != self._judged_views.get(name)}
        for model in self._models.values():
            if model.moved or model.plan.pool in changed:
                yield model.plan.resource, *model.judge(views)
        if changed or self._plan is not self._judged_plan:
            yield from self._judge_pools(views)
        self._judged_views, self._judged_plan = views, self._plan

    def retry_statuses(self) -> None:
        """An old CRD may have been upgraded, and take now the field that it refused."""
        for model in self._models.values():
            if model.entry.revision and SERVING not in model.plan.resource.status:
                model.moved = True

    def _judge_pools(self, views: Mapping[str, PoolState]) -> Iterator[Judgement]:
        members = Counter(each.spec.pool for each in self._plan.models)
        for each in self._plan.pools:
            if each.owner.kind is Kind.POOL:
                verdict = each.obstacle or rules.of_pool(views[each.owner.name])
                yield each.owner, verdict, {"models": members[each.owner.name]}

    def _declare_pools(self) -> None:
        """Gives each its plan, and the claims that its models' sources lie on."""
        used = defaultdict(set)
        for model in self._models.values():
            for revision in model.entry.revisions:
                if claim := pvc_of(revision.source):
                    used[revision.pool].add(claim)
        for each in self._plan.pools:
            if each.runs:
                self.pools[each.owner.name].declare(each, frozenset(used[each.owner.name]))

    def _views(self) -> dict[str, PoolState]:
        return {name: pool.view() for name, pool in self.pools.items()}
