"""The operator's copy of the namespace. A watch says which object has changed, and that one is read again."""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

from batchyard.resources.specs import config_map_of
from batchyard_operator.kube.client import ApiNotFound, KubeClient
from batchyard_operator.kube.objects import (
    ConfigMap,
    CustomResource,
    Deployment,
    DisruptionBudget,
    Json,
    Kind,
    ObjectVersion,
    PersistentVolumeClaim,
    stored_serving,
)
from batchyard_operator.kube.pods import Pod

log = logging.getLogger(__name__)

UPGRADE_CRDS = "kubectl apply --server-side --force-conflicts -f charts/batchyard/crds/"

_MOST_SINGLE_READS = 25
"""Beyond this many changed objects, one listing costs less."""


class _Versioned(Protocol):
    @property
    def stamp(self) -> ObjectVersion: ...


T = TypeVar("T", bound=_Versioned)


class _KindCache(Generic[T]):
    """The objects of one kind. Each method says whether anything changed."""

    def __init__(self, cluster: KubeClient, kind: Kind, parse: Callable[[Json], T]) -> None:
        self._cluster, self._kind, self._parse = cluster, kind, parse
        self.by_name: dict[str, T] = {}

    def read_all(self) -> bool:
        found = {body["metadata"]["name"]: self._parse(body) for body in self._cluster.list(self._kind)}
        return self.store((name, found.get(name)) for name in found.keys() | self.by_name.keys())

    def read(self, names: Iterable[str]) -> bool:
        return self.take((name, self._cluster.get(self._kind, name)) for name in names)

    def take(self, bodies: Iterable[tuple[str, Json | None]]) -> bool:
        return self.store((name, self._parse(body) if body else None) for name, body in bodies)

    def store(self, objects: Iterable[tuple[str, T | None]]) -> bool:
        changed = False
        for name, new in list(objects):
            old = self.by_name.get(name)
            changed |= new != old
            if new is None:
                self.by_name.pop(name, None)
            elif old is None or (new, new.stamp) != (old, old.stamp):
                self.by_name[name] = new
        return changed

    def stamp(self, name: str) -> ObjectVersion | None:
        known = self.by_name.get(name)
        return known.stamp if known else None


class ObjectCache:
    """Any thread may call `notice`. All else belongs to the loop."""

    def __init__(self, cluster: KubeClient) -> None:
        self._cluster = cluster
        parsers: dict[Kind, Callable[[Json], Any]] = {
            Kind.MODEL: partial(CustomResource.of, Kind.MODEL),
            Kind.POOL: partial(CustomResource.of, Kind.POOL),
            Kind.DEPLOYMENT: Deployment.of,
            Kind.CLAIM: PersistentVolumeClaim.of,
            Kind.CONFIG_MAP: ConfigMap.of,
            Kind.BUDGET: DisruptionBudget.of,
            Kind.POD: Pod.of,
        }
        self._copies = {kind: _KindCache(cluster, kind, parse) for kind, parse in parsers.items()}
        self.models: dict[str, CustomResource] = self._copies[Kind.MODEL].by_name
        self.pools: dict[str, CustomResource] = self._copies[Kind.POOL].by_name
        self.deployments: dict[str, Deployment] = self._copies[Kind.DEPLOYMENT].by_name
        """Those of others too, since they may hold a name that a pool wants."""
        self.claims: dict[str, PersistentVolumeClaim] = self._copies[Kind.CLAIM].by_name
        self.config_maps: dict[str, ConfigMap] = self._copies[Kind.CONFIG_MAP].by_name
        """Only those that a model names."""
        self.budgets: dict[str, DisruptionBudget] = self._copies[Kind.BUDGET].by_name
        self.changed = True
        """Set at each change that bears on the plan, and cleared by whoever has acted on it."""
        self._pods: dict[str, list[Pod]] | None = None
        self._named: set[str] = set()
        self._stale: dict[Kind, set[str]] = {}
        self._lock = threading.Lock()
        self._pools_watched = True

    def notice(self, kind: Kind, metadata: Json, *, gone: bool) -> bool:
        """Takes a watch's event, and says whether it is news. The echo of a status write is not."""
        name = metadata["name"]
        if kind is Kind.CONFIG_MAP and name not in self._named:
            return False
        if not gone and ObjectVersion.of(kind, metadata) == self._copies[kind].stamp(name):
            return False
        with self._lock:
            self._stale.setdefault(kind, set()).add(name)
        return True

    def refresh(self, *, everything: bool) -> None:
        """Reads what has been noticed. After a failure, ask for `everything`."""
        with self._lock:
            stale, self._stale = self._stale, {}
        # Models first, so that what was applied before one of them is not taken to be missing.
        for kind in (Kind.MODEL, Kind.POOL, Kind.DEPLOYMENT, Kind.CLAIM, Kind.BUDGET, Kind.POD):
            names = stale.get(kind, set())
            if everything or len(names) > _MOST_SINGLE_READS or self._is_polled(kind):
                self._read_all(kind)
            else:
                self._note(kind, self._copies[kind].read(names))
        self._refresh_config_maps(stale.get(Kind.CONFIG_MAP, set()), everything)

    def record(self, kind: Kind, name: str, body: Json | None) -> None:
        """Takes in a write of our own, ahead of its event."""
        self._note(kind, self._copies[kind].take([(name, body)]))

    def find(self, kind: Kind, name: str) -> Any:
        return self._copies[kind].by_name.get(name)

    def pods_of(self, deployment: str) -> list[Pod]:
        if self._pods is None:
            self._pods = defaultdict(list)
            for pod in self._copies[Kind.POD].by_name.values():
                self._pods[pod.deployment].append(pod)
        return self._pods.get(deployment, [])

    def _note(self, kind: Kind, changed: bool) -> None:
        if changed and kind is Kind.POD:
            self._pods = None
        elif changed and kind is not Kind.BUDGET:
            self.changed = True

    def _is_polled(self, kind: Kind) -> bool:
        return kind is Kind.POOL and not self._pools_watched

    def _read_all(self, kind: Kind) -> None:
        copies = self._copies[kind]
        try:
            self._note(kind, copies.read_all())
        except ApiNotFound:
            if kind is not Kind.POOL:
                raise
            if self._pools_watched:
                log.warning(
                    "the ModelPool CRD is missing, as Helm never upgrades CRDs. Run: %s", UPGRADE_CRDS
                )
            self._pools_watched = False  # kopf looks for a kind only as it starts
            self.changed |= copies.store((name, None) for name in self.pools)

    def _refresh_config_maps(self, stale: set[str], everything: bool) -> None:
        copies, before = self._copies[Kind.CONFIG_MAP], self._named
        if self.changed:
            self._named = {name for model in self.models.values() for name in _config_maps_of(model)}
            copies.store((name, None) for name in before - self._named)
            stale |= self._named - before
        if everything and self._named:
            listed = (each["metadata"] for each in self._cluster.list(Kind.CONFIG_MAP, metadata_only=True))
            stamps = {each["name"]: ObjectVersion.of(Kind.CONFIG_MAP, each) for each in listed}
            stale = {name for name in self._named if stamps.get(name) != copies.stamp(name)}
        self.changed |= copies.read(stale & self._named)


def _config_maps_of(model: CustomResource) -> Iterator[str]:
    """That of the revision that serves too: after a failed update, an empty Redis needs its files."""
    serving = stored_serving(model.status)
    for source in (model.spec.get("source"), serving and serving.revision.source):
        if name := config_map_of(str(source)):
            yield name
