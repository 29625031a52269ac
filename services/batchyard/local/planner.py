"""Works out from the declared resources which models and pools there should be. No I/O lives here."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from batchyard.local.config_data import CONFIG_MAP, SECRET, ConfigData, ConfigDataIndex, api_keys, environment
from batchyard.local.documents import DeclaredModel, DeclaredPool, DeclaredResource
from batchyard.registry.naming import assign_names
from batchyard.registry.revisions import config_map_source
from batchyard.resources.specs import ModelSpec, PoolSpec


@dataclass(frozen=True)
class LocalModelPlan:
    name: str
    spec: ModelSpec
    source: str | None = None
    """The pinned source, if it is a ConfigMap."""
    obstacle: str | None = None
    keys: tuple[str, ...] = field(default=(), repr=False)
    """The digests of the Secret that it names."""


@dataclass(frozen=True)
class LocalPoolPlan:
    spec: PoolSpec
    env: dict[str, str] = field(repr=False)
    shared: bool
    """Whether it is a `ModelPool`. If not, it is the own pool of the model that has its name."""


@dataclass(frozen=True)
class LocalPlan:
    models: list[LocalModelPlan] = field(default_factory=list)
    pools: dict[str, LocalPoolPlan] = field(default_factory=dict)
    files: dict[str, dict[str, bytes]] = field(default_factory=dict)
    """Those of ConfigMaps, by pinned source."""
    faults: list[str] = field(default_factory=list)
    """What is wrong, other than the models' obstacles."""


def make_plan(oldest_first: Iterable[tuple[str, DeclaredResource]], before: LocalPlan) -> LocalPlan:
    """Each resource comes with where it was declared. Of two that want one name, the older keeps it."""
    plan = LocalPlan()
    resources = _without_clashes(_without_repeats(oldest_first, plan.faults), plan.faults)
    bundles = {(each.kind, each.name): each for each in resources if isinstance(each, ConfigData)}
    for name, (spec, shared) in _pool_owners(resources, before).items():
        env, faults = environment(spec, bundles)
        plan.pools[name] = LocalPoolPlan(spec, env, shared)
        plan.faults.extend(f"{name}: {fault}" for fault in faults)
    keys = _keys(resources, bundles, plan.faults)
    for each in resources:
        if isinstance(each, DeclaredModel):
            source, fault = _config_map_source(each.spec, bundles, plan)
            obstacle = _pool_fault(each, plan) or fault
            plan.models.append(
                LocalModelPlan(each.name, each.spec, source, obstacle, keys.get(each.name, ()))
            )
        elif isinstance(each, DeclaredPool) and not plan.pools[each.name].shared:
            plan.faults.append(
                f"the ModelPool {each.name} is not run: the older model of that name has a pool of its own"
            )
    return plan


def _without_repeats(
    declared: Iterable[tuple[str, DeclaredResource]], faults: list[str]
) -> list[DeclaredResource]:
    """Of those with one kind and name, the first."""
    unique: dict[tuple[str, str], DeclaredResource] = {}
    secrets_given_twice = []
    for origin, each in declared:
        if unique.setdefault((each.kind, each.name), each) is each:
            continue
        if isinstance(each, DeclaredModel):
            faults.append(f"{origin}: {each.name} is not served: another model has that name")
        elif isinstance(each, DeclaredPool):
            faults.append(f"{origin}: {each.name} is not run: another ModelPool has that name")
        elif each.kind == SECRET:
            secrets_given_twice.append((origin, each.name))
    models = [each for each in unique.values() if isinstance(each, DeclaredModel)]
    for origin, name in secrets_given_twice:  # whoever meant it as a rotation must hear that it is none
        if any(each.spec.api_keys_secret == name for each in models):
            faults.append(f"{origin}: the keys in {name} are not used: an older Secret has that name")
    return list(unique.values())


def _without_clashes(resources: Sequence[DeclaredResource], faults: list[str]) -> list[DeclaredResource]:
    """Leaves out each model that wants a name or an alias which an older one has."""
    models = (each for each in resources if isinstance(each, DeclaredModel))
    refused = assign_names((each.name, each.spec.aliases) for each in models).refused
    faults += [f"{name} is not served: {why}" for name, why in refused.items()]
    return [each for each in resources if not (isinstance(each, DeclaredModel) and each.name in refused)]


def _keys(
    resources: Sequence[DeclaredResource], bundles: ConfigDataIndex, faults: list[str]
) -> dict[str, tuple[str, ...]]:
    """By model. A Secret is hashed, and its fault told, once for all the models that name it."""
    users = defaultdict(list)
    for each in resources:
        if isinstance(each, DeclaredModel) and each.spec.api_keys_secret:
            users[each.spec.api_keys_secret].append(each.name)
    keys: dict[str, tuple[str, ...]] = {}
    for secret, (first, *others) in users.items():
        digests, fault = api_keys(secret, bundles)
        keys |= dict.fromkeys((first, *others), digests)
        if fault:
            who = f"{first} and {len(others)} more are" if others else f"{first} is"
            faults.append(f"{who} closed: {fault}")
    return keys


def _pool_owners(
    resources: Sequence[DeclaredResource], before: LocalPlan
) -> dict[str, tuple[PoolSpec, bool]]:
    """Each pool's spec, and whether it is shared. A name stays with its holder, however old the other is."""
    owners: dict[str, tuple[PoolSpec, bool]] = {}
    for each in resources:
        if isinstance(each, DeclaredPool):
            spec, shared = each.spec, True
        elif isinstance(each, DeclaredModel) and each.spec.pool is None:
            spec, shared = each.spec.dedicated_pool, False
        else:
            continue
        held = before.pools.get(each.name)
        if each.name not in owners or (held and held.shared == shared):
            owners[each.name] = spec, shared
    return owners


def _pool_fault(model: DeclaredModel, plan: LocalPlan) -> str | None:
    wanted = model.spec.pool
    pool = plan.pools.get(wanted or model.name)
    if pool and pool.shared == bool(wanted):
        return model.spec.conflict_with(pool.spec)
    if wanted is None:
        return f"its own pool would have the name of the older ModelPool {model.name!r}: rename one of them"
    if pool:
        return f"the pool {wanted!r} belongs to the model of that name: give the ModelPool another"
    return f"there is no ModelPool {wanted!r}: declare it in one of the files"


def _config_map_source(
    spec: ModelSpec, bundles: ConfigDataIndex, plan: LocalPlan
) -> tuple[str | None, str | None]:
    """The pinned source, whose files go into the plan, or why there is none."""
    if spec.config_map is None:
        return None, None
    bundle = bundles.get((CONFIG_MAP, spec.config_map))
    if bundle is None:
        return None, f"there is no ConfigMap {spec.config_map!r}: declare it in one of the files"
    if bundle.fault:
        return None, bundle.fault
    # Its files are hashed once, for all the models that name it.
    pinned = (source for source, files in plan.files.items() if files is bundle.values)
    source = next(pinned, None) or config_map_source(bundle.name, bundle.values)
    plan.files[source] = bundle.values
    return source, None
