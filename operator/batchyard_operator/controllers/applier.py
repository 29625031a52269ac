"""Writes a pool's Deployments and its disruption budget, and only when one is not as it should be."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

from batchyard.errors import describe
from batchyard.messages import Stage
from batchyard_operator.kube.cache import ObjectCache
from batchyard_operator.kube.client import ApiNotFound, ApiRefused, KubeClient
from batchyard_operator.kube.objects import Deployment, DisruptionBudget, Json, Kind, deployment_name
from batchyard_operator.kube.pods import Pod

RETRY_SECONDS = 30.0


@dataclass(frozen=True)
class _ApplyAttempt:
    manifest: Json
    left: Deployment | DisruptionBudget | None
    """The object as it stood afterwards."""
    refusal: str | None
    time: float


class DeploymentApplier:
    """Those of one pool, whose names the plan has found to be free or its own.

    The API server adds defaults and rewrites quantities, so a stored object cannot be compared with a
    manifest. Instead, an object is right while it has the generation that applying this manifest left.
    A new operator therefore applies each one once, which the API server finds to change nothing.
    """

    def __init__(
        self, pool: str, cluster: KubeClient, namespace: ObjectCache, on_repair: Callable[[str], None]
    ) -> None:
        self._names = {stage: deployment_name(pool, stage) for stage in Stage}
        self._cluster, self._namespace, self._on_repair = cluster, namespace, on_repair
        self._attempts: dict[tuple[Kind, str], _ApplyAttempt] = {}

    @property
    def live(self) -> dict[Stage, Deployment]:
        stored = self._namespace.deployments
        return {stage: stored[name] for stage, name in self._names.items() if name in stored}

    @property
    def claims(self) -> frozenset[str]:
        """Those that they mount as sources. Read from the cluster, so that a new operator replaces no pod."""
        return frozenset().union(*(each.claims for each in self.live.values()))

    def pods(self, stage: Stage) -> list[Pod]:
        return self._namespace.pods_of(self._names[stage])

    def ensure(self, manifest: Json, now: float) -> str | None:
        """Returns the API server's words if it refuses the manifest."""
        kind, name = key = Kind.of(manifest), manifest["metadata"]["name"]
        live, last = self._namespace.find(kind, name), self._attempts.get(key)
        unchanged = last and (last.manifest, last.left) == (manifest, live)
        if last and unchanged and (not last.refusal or now - last.time < RETRY_SECONDS):
            return last.refusal
        try:
            if isinstance(live, Deployment):
                self._prepare(live, manifest)
            # Force only what we know to be ours: someone may have taken the name since it was read.
            self._namespace.record(kind, name, self._cluster.apply(manifest, force=live is not None))
        except ApiRefused as error:
            self._attempts[key] = _ApplyAttempt(manifest, live, describe(error), now)
            return describe(error)
        applied = self._namespace.find(kind, name)
        if last and not last.refusal and last.manifest == manifest and applied != live:
            self._on_repair(f"the {kind.title} {name} had been {'edited' if live else 'deleted'}")
        self._attempts[key] = _ApplyAttempt(manifest, applied, None, now)
        return None

    def _prepare(self, live: Deployment, manifest: Json) -> None:
        """Sees to it that the apply removes what was added by hand, and leaves replicas that are not ours."""
        if live.reclaimed_fields:
            metadata = {"resourceVersion": live.stamp.version, "managedFields": live.reclaimed_fields}
            live = Deployment.of(self._cluster.patch(Kind.DEPLOYMENT, live.name, metadata))
        if live.has_our_replicas and "replicas" not in manifest["spec"]:
            self._cluster.set_replicas(live, live.replicas)

    def keep_budget(self, manifest: Json, now: float) -> None:
        """Gives way to anyone else's, since Kubernetes never evicts a pod that has two."""
        others = [each for each in self._namespace.budgets.values() if not each.owner]
        pods, name = self.pods(Stage.INFER), self._names[Stage.INFER]
        if any(each.name == name or any(each.selects(pod.labels) for pod in pods) for each in others):
            self.drop_budget()
        else:
            self.ensure(manifest, now)

    def drop_budget(self) -> None:
        budget = self._namespace.budgets.get(self._names[Stage.INFER])
        if budget and budget.owner:
            self._delete(Kind.BUDGET, budget)

    def wake(self, stage: Stage) -> bool:
        """For when a manifest cannot be built or applied. Says whether it went from no replicas to one.

        Replicas that someone else has set are left.
        """
        live = self.live.get(stage)
        if not live or live.replicas or not live.has_our_replicas:
            return False
        self._namespace.record(Kind.DEPLOYMENT, live.name, self._cluster.set_replicas(live, 1))
        return True

    def mark(self, pod: str, metadata: Json) -> None:
        with contextlib.suppress(ApiNotFound):
            self._namespace.record(Kind.POD, pod, self._cluster.patch(Kind.POD, pod, metadata))

    def evict(self, pod: Pod) -> None:
        with contextlib.suppress(ApiNotFound):
            self._cluster.evict(pod.name, pod.stamp.uid)

    def remove(self) -> None:
        self.drop_budget()
        for deployment in self.live.values():
            self._delete(Kind.DEPLOYMENT, deployment)

    def _delete(self, kind: Kind, live: Deployment | DisruptionBudget) -> None:
        self._cluster.delete(kind, live.name, live.stamp.uid)
        self._namespace.record(kind, live.name, None)
        self._attempts.pop((kind, live.name), None)
