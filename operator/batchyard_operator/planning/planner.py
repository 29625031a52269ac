"""Decides who holds each pool's name, and what stands in each model's way. Pure."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from batchyard.messages import Stage
from batchyard.registry import naming
from batchyard.resources.specs import ModelSpec, PoolSpec
from batchyard_operator.kube.objects import (
    ConfigMap,
    CustomResource,
    Deployment,
    Kind,
    PersistentVolumeClaim,
    ResourceKey,
    deployment_name,
)
from batchyard_operator.manifests.builders import PvcMounts
from batchyard_operator.planning.parsing import ParsedModel, ParsedPool
from batchyard_operator.status.rules import Condition, stalled

_Holders = dict[str, set[ResourceKey | None]]
"""By the name of a pool, the owners of the Deployments that it would have. None is a stranger."""


class RelatedObjects(NamedTuple):
    """By name, the objects that resources refer to."""

    deployments: Mapping[str, Deployment]
    claims: Mapping[str, PersistentVolumeClaim]
    config_maps: Mapping[str, ConfigMap]


@dataclass(frozen=True)
class PoolPlan:
    owner: CustomResource
    """A ModelPool, or a model with a pool of its own."""
    spec: PoolSpec | None = None
    """Without one, the Deployments are left as they are."""
    obstacle: Condition | None = None
    runs: bool = True
    """It has pods, or is to get them."""

    @property
    def retiring(self) -> bool:
        """Its model wants it no longer."""
        return not self.spec and not self.obstacle


@dataclass(frozen=True)
class ModelPlan:
    resource: CustomResource
    spec: ModelSpec
    source: str | None = None
    """A ConfigMap's, pinned."""
    obstacle: Condition | None = None
    """Why this spec cannot even be tried."""
    outranked: bool = False
    """An older model has one of its names, and so it is not served at all."""

    @property
    def pool(self) -> str:
        return self.spec.pool or self.resource.name

    @property
    def secret(self) -> str | None:
        """The one to read its keys from."""
        return None if self.outranked else self.spec.api_keys_secret


class NamespacePlan(NamedTuple):
    models: list[ModelPlan]
    pools: list[PoolPlan]
    """Of those with one name, at most one runs."""

    @property
    def uids(self) -> set[str]:
        """Of every resource in it."""
        resources = [each.resource for each in self.models] + [each.owner for each in self.pools]
        return {each.stamp.uid for each in resources}


def make(
    models: Iterable[tuple[CustomResource, ParsedModel]],
    pools: Iterable[tuple[CustomResource, ParsedPool]],
    around: RelatedObjects,
) -> NamespacePlan:
    oldest_first = sorted(models, key=lambda each: (each[0].created, each[0].name))
    serving = {resource.name for resource, _ in oldest_first if resource.status.get("servingRevision")}
    names = naming.assign_names(
        ((each.name, declared.spec.aliases) for each, declared in oldest_first), serving
    )
    bids = [_bid(resource, declared, around) for resource, declared in pools]
    holders = _holders(around.deployments)
    shared = {bid.owner.name: bid.owner for bid in bids}
    for resource, declared in oldest_first:
        name = resource.name
        has_pods = resource.key in holders.get(name, ())
        if declared.pool and names.owners.get(name) == name:
            bids.append(_bid(resource, declared.pool, around))
        elif has_pods and declared.spec.pool == name and name in shared:  # they go to the pool that it joins
            holders[name] = (holders[name] - {resource.key}) | {shared[name].key}
        elif has_pods:  # they retire
            bids.append(PoolPlan(resource))
    awarded = {plan.owner.key: plan for plan in _award(bids, holders, around)}
    planned = [
        _clashing(resource, declared, names) or _model(resource, declared, awarded, around)
        for resource, declared in oldest_first
    ]
    return NamespacePlan(planned, list(awarded.values()))


def mounts(
    used: frozenset[str],
    mounted: frozenset[str],
    proved: frozenset[str],
    downloads: str,
    claims: Mapping[str, PersistentVolumeClaim],
) -> PvcMounts:
    """The claims that a pool's pods are to mount, given those that its models use and that it has `mounted`.

    Each change replaces the pods, so a mount outlasts its use. But only a `proved` one does, which pods have
    started with: one that they cannot start with would jam every rollout.
    """

    def is_usable(name: str) -> bool:
        return name in claims and (not claims[name].stamp.deleting or name in mounted & used)

    names = frozenset(filter(is_usable, used | (mounted & proved)))
    return PvcMounts(
        names, any(claims[name].is_for_one_node for name in {*names, downloads} if name in claims)
    )


def _clashing(
    resource: CustomResource, declared: ParsedModel, names: naming.NameAssignment
) -> ModelPlan | None:
    """The plan of a model that wants a name which is taken. If it was serving, it keeps its other names."""
    name, spec = resource.name, declared.spec
    if name not in names.refused:
        return None
    kept = [alias for alias in spec.aliases if names.owners.get(alias) == name]
    return ModelPlan(
        resource,
        spec.model_copy(update={"aliases": kept}),
        obstacle=stalled("NameClash", names.refused[name]),
        outranked=names.owners.get(name) != name,
    )


def _holders(deployments: Mapping[str, Deployment]) -> _Holders:
    holders = defaultdict(set)
    for name, deployment in deployments.items():
        pool, _, suffix = name.rpartition("-")
        if suffix in tuple(Stage):
            holders[pool].add(deployment.owner)
    return dict(holders)


def _bid(owner: CustomResource, declared: ParsedPool, around: RelatedObjects) -> PoolPlan:
    if declared.spec is None:
        return PoolPlan(owner, obstacle=stalled("InvalidSpec", str(declared.fault)))
    if obstacle := _missing_claim(declared.spec.downloads.claim_name, around):
        return PoolPlan(owner, obstacle=obstacle)
    return PoolPlan(owner, declared.spec)


def _award(bids: Sequence[PoolPlan], holders: _Holders, around: RelatedObjects) -> Iterable[PoolPlan]:
    """A name stays with whoever has pods under it, and otherwise goes to the older resource."""

    def rank(bid: PoolPlan) -> tuple[bool, str, str]:
        return bid.owner.key not in holders.get(bid.owner.name, ()), bid.owner.created, bid.owner.kind.title

    winners: dict[str, CustomResource] = {}
    for bid in sorted(bids, key=rank):
        name = bid.owner.name
        winner, held_by = winners.setdefault(name, bid.owner), holders.get(name, set())
        if winner is not bid.owner:
            message = f"the {winner.kind.title} {name} has a pool of this name already: rename one of them"
            yield PoolPlan(bid.owner, None, stalled("NameClash", message), runs=False)
        elif held_by - {winner.key}:
            yield PoolPlan(bid.owner, None, _foreign(winner, around), runs=False)
        else:
            yield replace(bid, runs=bool(bid.spec or held_by))


def _foreign(owner: CustomResource, around: RelatedObjects) -> Condition:
    live = (around.deployments.get(deployment_name(owner.name, stage)) for stage in Stage)
    name = next(each.name for each in live if each and each.owner != owner.key)
    what = "model" if owner.kind is Kind.MODEL else "pool"
    message = f"the Deployment {name} is not this {what}'s: delete it, or rename the {what}"
    return stalled("DeploymentExists", message)


def _model(
    resource: CustomResource,
    declared: ParsedModel,
    pools: Mapping[ResourceKey, PoolPlan],
    around: RelatedObjects,
) -> ModelPlan:
    spec = declared.spec
    if declared.fault:
        return ModelPlan(resource, spec, None, stalled("InvalidSpec", declared.fault))
    if spec.pool:
        obstacle = _unusable_pool(spec, pools.get((Kind.POOL.title, spec.pool)))
    else:
        obstacle = pools[resource.key].obstacle
    obstacle = obstacle or _missing_claim(spec.pvc, around)
    if not obstacle and spec.pool and spec.pvc and not around.claims[spec.pvc].is_bound:
        # Pods that wait for it would take the pool's other models with them.
        obstacle = stalled(
            "ClaimMissing", f"the PersistentVolumeClaim {spec.pvc} is not bound: give it a volume"
        )
    if not (name := spec.config_map):
        return ModelPlan(resource, spec, None, obstacle)
    if config_map := around.config_maps.get(name):
        return ModelPlan(resource, spec, config_map.source, obstacle)
    missing = stalled(
        "ConfigMapMissing", f"there is no ConfigMap {name} in this namespace: create it, or name another"
    )
    return ModelPlan(resource, spec, None, obstacle or missing)


def _unusable_pool(spec: ModelSpec, pool: PoolPlan | None) -> Condition | None:
    if pool is None:
        return stalled("PoolMissing", f"there is no ModelPool {spec.pool}: create it, or name another")
    if pool.obstacle and not pool.runs:
        return stalled("PoolStalled", f"its pool is stalled: {pool.obstacle.message}")
    fault = pool.spec and spec.conflict_with(pool.spec)
    return stalled("InvalidSpec", fault) if fault else None


def _missing_claim(name: str | None, around: RelatedObjects) -> Condition | None:
    if name and name not in around.claims:
        return stalled(
            "ClaimMissing",
            f"there is no PersistentVolumeClaim {name} in this namespace: create it, or name another",
        )
    if name and around.claims[name].stamp.deleting:
        return stalled("ClaimMissing", f"the PersistentVolumeClaim {name} is being deleted: name another")
    return None
