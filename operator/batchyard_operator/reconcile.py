"""The steps of one pass over the namespace. While nothing changes, each does next to nothing."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

from batchyard.broker.control import Control
from batchyard.messages import Stage, Survey
from batchyard.resources.specs import PoolSpec, claim_of
from batchyard_operator import declarations, plans, status, verdicts
from batchyard_operator.cluster import Cluster
from batchyard_operator.deployments import Deployments
from batchyard_operator.events import Events
from batchyard_operator.keyring import Keyring
from batchyard_operator.models import Model
from batchyard_operator.namespace import Namespace
from batchyard_operator.objects import Kind, Resource, Stamp
from batchyard_operator.outbox import Outbox
from batchyard_operator.pools import Pool
from batchyard_operator.settings import OperatorSettings
from batchyard_operator.verdicts import View

T = TypeVar("T")


class Reconciler:
    """Each tick: `observe`, `survey`, `publish`, `arrange` and `deploy` each pool, and `judge`."""

    def __init__(
        self, settings: OperatorSettings, cluster: Cluster, control: Control, keyring: Keyring
    ) -> None:
        self._settings, self._cluster, self._control = settings, cluster, control
        self._keyring, self._keys = keyring, keyring.keys
        self.namespace = Namespace(cluster)
        self.events = Events(cluster, settings.namespace)
        self.outbox = Outbox(cluster, self.events)
        self.pools: dict[str, Pool] = {}
        """Those that run."""
        self._models: dict[str, Model] = {}
        """By uid."""
        self._plan: plans.Plan | None = None
        self._declared_models: dict[Stamp, declarations.DeclaredModel] = {}
        self._declared_pools: dict[Stamp, declarations.DeclaredPool] = {}
        self._judged: dict[str, View] = {}
        self._wanted: dict[str, set[Stage]] = {}
        """By pool, the stages that updates wait for."""
        self._replanned = self._published = False

    @property
    def under_way(self) -> bool:
        """Something waits for word from running pods, or for a moment to pass, which no event announces."""
        if any(pool.sizer.is_in_a_hurry for pool in self.pools.values()):
            return True
        alive = {name for name, view in self._judged.items() if view.reports}
        return any(model.under_way and model.plan.pool in alive for model in self._models.values())

    def observe(self, *, everything: bool) -> None:
        self.namespace.refresh(everything=everything)
        if everything:  # An old CRD may have been upgraded, and take now what it refused.
            for model in self._models.values():
                model.moved |= bool(model.entry.revision) and status.SERVING not in model.plan.resource.status
        if self.namespace.changed:
            self._replan()
            self.namespace.changed, self._replanned = False, True

    def survey(self, now: float) -> None:
        """One failure stands for the tick, lest every pool wait out a timeout."""
        surveys: dict[str, Survey] = {}
        try:
            for name in self.pools:
                surveys[name] = self._control.survey(name)
        finally:
            for name, pool in self.pools.items():
                pool.observe(surveys.get(name), now)

    def publish(self) -> None:
        """Moves each rollout on, and writes the registry if it differs: Redis may have restarted empty."""
        if self._plan is None:
            return  # Until the first listing, an empty registry would take every model away.
        self._published = False
        # Here, and not with the plan: a key must be revoked even while the namespace cannot be read.
        if (keys := self._keyring.keys) is not self._keys:
            for model in self._models.values():
                model.rekey(keys)
            self._keys = keys
        views = self._views()
        moved = [model for model in self._models.values() if model.advance(views)]
        if moved:
            self._declare_pools(self._plan)  # a claim may have fallen out of use
        self._wanted = defaultdict(set)
        for model in self._models.values():
            if stages := model.waits_for:
                self._wanted[model.plan.pool] |= stages
        self._control.publish(
            [model.entry for model in self._models.values() if not model.plan.outranked],
            {each.source: each.files for each in self.namespace.config_maps.values()},
        )
        self._published = True

    def arrange(self, name: str, now: float) -> None:
        """Ahead of `deploy`, so that new workers find their marks, and a scale-down takes the stranded."""
        self.pools[name].arrange(now)

    def deploy(self, name: str, now: float) -> None:
        pool = self.pools[name]
        if pool.plan.retiring and self._is_drained(pool.plan.owner):
            pool.deployments.remove()
        else:
            pool.deploy(self._wanted.get(name, set()), now)

    def judge(self) -> None:
        """Puts in the outbox the status of each resource that may have a new one."""
        views = self._views()
        changed = {name for name, view in views.items() if view != self._judged.get(name)}
        for model in self._models.values():
            if model.moved or model.plan.pool in changed:
                self.outbox.put(model.plan.resource, *model.judge(views))
        if self._plan and (changed or self._replanned):
            self._judge_pools(self._plan, views)
        self._judged, self._replanned = views, False

    def _replan(self) -> None:
        namespace = self.namespace
        models = self._parse(namespace.models.values(), self._declared_models, declarations.model)
        pools = self._parse(namespace.pools.values(), self._declared_pools, declarations.pool)
        around = plans.Surroundings(namespace.deployments, namespace.claims, namespace.config_maps)
        plan = plans.make(models, pools, around)
        running = {each.owner.name: each for each in plan.pools if each.runs}
        self._keyring.follow({each.secret for each in plan.models if each.secret})
        followed = {}
        for each in plan.models:
            uid = each.resource.stamp.uid
            followed[uid] = self._models.get(uid) or Model(each)
            followed[uid].declare(each, running, self._keyring.keys)
        self._plan, self._models = plan, followed
        self.pools = {name: self.pools.get(name) or self._new_pool(each) for name, each in running.items()}
        self._declare_pools(plan)
        self.outbox.keep({resource.stamp.uid for resource, _ in (*models, *pools)})

    def _parse(
        self, resources: Iterable[Resource], memo: dict[Stamp, T], parse: Callable[[Resource, PoolSpec], T]
    ) -> list[tuple[Resource, T]]:
        """Checks a spec once. The garbage collector is at work on what is being deleted: do not fight it."""
        alive = [resource for resource in resources if not resource.stamp.deleting]
        parsed = [(each, memo.get(each.stamp) or parse(each, self._settings.pool_defaults)) for each in alive]
        memo.clear()
        memo.update((resource.stamp, declared) for resource, declared in parsed)
        return parsed

    def _new_pool(self, plan: plans.PoolPlan) -> Pool:
        return Pool(
            plan, Deployments(plan.owner.name, self._cluster, self.namespace), self.events, self._settings
        )

    def _declare_pools(self, plan: plans.Plan) -> None:
        used = defaultdict(set)
        for revision in (each for model in self._models.values() for each in model.entry.revisions):
            if claim := claim_of(revision.source):
                used[revision.pool].add(claim)
        for each in plan.pools:
            if each.runs:
                pool, claims = self.pools[each.owner.name], frozenset(used[each.owner.name])
                kept, downloads = (
                    pool.proved | pool.mounted & claims,
                    each.spec.downloads.claim_name if each.spec else "",
                )
                pool.declare(each, plans.mounts(kept, claims, downloads, self.namespace.claims))

    def _views(self) -> dict[str, View]:
        return {name: pool.view() for name, pool in self.pools.items()}

    def _is_drained(self, owner: Resource) -> bool:
        """Nothing is in the model's own pool, and neither a gateway nor a new operator would send more."""
        stored = status.stored_serving(owner.status)
        revisions = self._models[owner.stamp.uid].entry.revisions + ([stored.revision] if stored else [])
        if not self._published or any(each.pool == owner.name for each in revisions):
            return False
        # Asked afresh: items may have been admitted between this tick's survey and its publication.
        return not any(each.waiting or each.held for each in self._control.survey(owner.name).counts.values())

    def _judge_pools(self, plan: plans.Plan, views: Mapping[str, View]) -> None:
        members = Counter(each.spec.pool for each in plan.models)
        for each in plan.pools:
            if each.owner.kind is Kind.POOL:
                verdict = each.obstacle or verdicts.of_pool(views[each.owner.name])
                self.outbox.put(each.owner, verdict, {"models": members[each.owner.name]})
