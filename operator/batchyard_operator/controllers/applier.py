"""Writes a pool's Deployments and its disruption budget, but only when one is not as it should be."""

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
"""How long to wait before applying a refused manifest again."""


@dataclass(frozen=True)
class _ApplyAttempt:
    manifest: Json
    result: Deployment | DisruptionBudget | None
    """The object as it was after the attempt."""
    refusal: str | None
    time: float


class DeploymentApplier:
    """Makes the writes for one pool. The planner has checked that no one else owns its Deployments' names.

    The API server adds defaults and rewrites quantities, so a stored object cannot be compared with a
    manifest. Instead, an object counts as correct while it has the generation that applying the same manifest
    left. A new operator therefore applies each object once, and the API server finds nothing to change.
    """

    def __init__(
        self, pool: str, kube: KubeClient, cache: ObjectCache, on_repair: Callable[[str], None]
    ) -> None:
        self._names = {stage: deployment_name(pool, stage) for stage in Stage}
        self._kube, self._cache, self._on_repair = kube, cache, on_repair
        self._attempts: dict[tuple[Kind, str], _ApplyAttempt] = {}

    @property
    def deployments(self) -> dict[Stage, Deployment]:
        """The pool's Deployments that exist now."""
        cached = self._cache.deployments
        return {stage: cached[name] for stage, name in self._names.items() if name in cached}

    @property
    def mounted_pvcs(self) -> frozenset[str]:
        """The PVCs that the Deployments mount as sources. A new operator keeps them, and replaces no pod."""
        return frozenset().union(*(each.source_pvcs for each in self.deployments.values()))

    def pods(self, stage: Stage) -> list[Pod]:
        return self._cache.pods_of(self._names[stage])

    def ensure(self, manifest: Json, now: float) -> str | None:
        """Apply a manifest unless its object is known to match. Return the message of a refusal, or None."""
        kind, name = key = Kind.of_manifest(manifest), manifest["metadata"]["name"]
        existing, last = self._cache.get(kind, name), self._attempts.get(key)
        unchanged = last and (last.manifest, last.result) == (manifest, existing)
        if last and unchanged and (not last.refusal or now - last.time < RETRY_SECONDS):
            return last.refusal
        try:
            if isinstance(existing, Deployment):
                self._fix_field_ownership(existing, manifest)
            # A new object is not forced, because someone may have taken its name since the cache was read.
            self._cache.record_write(kind, name, self._kube.apply(manifest, force=existing is not None))
        except ApiRefused as error:
            self._attempts[key] = _ApplyAttempt(manifest, existing, describe(error), now)
            return describe(error)
        applied = self._cache.get(kind, name)
        if last and not last.refusal and last.manifest == manifest and applied != existing:
            self._on_repair(f"the {kind.title} {name} had been {'edited' if existing else 'deleted'}")
        self._attempts[key] = _ApplyAttempt(manifest, applied, None, now)
        return None

    def _fix_field_ownership(self, existing: Deployment, manifest: Json) -> None:
        """Make sure that the next apply removes manual edits, and keeps the replicas if it omits them."""
        if existing.adopted_fields:
            metadata = {"resourceVersion": existing.meta.version, "managedFields": existing.adopted_fields}
            existing = Deployment.from_json(self._kube.patch(Kind.DEPLOYMENT, existing.name, metadata))
        if existing.operator_owns_replicas and "replicas" not in manifest["spec"]:
            self._kube.set_replicas(existing, existing.replicas)

    def ensure_pdb(self, manifest: Json, now: float) -> None:
        """Apply the disruption budget, unless the user has one. Kubernetes never evicts a pod with two."""
        foreign = [pdb for pdb in self._cache.pdbs.values() if not pdb.owner]
        pods, name = self.pods(Stage.INFER), self._names[Stage.INFER]
        if any(pdb.name == name or any(pdb.selects(pod.labels) for pod in pods) for pdb in foreign):
            self.delete_pdb()
        else:
            self.ensure(manifest, now)

    def delete_pdb(self) -> None:
        pdb = self._cache.pdbs.get(self._names[Stage.INFER])
        if pdb and pdb.owner:
            self._delete(Kind.PDB, pdb)

    def wake(self, stage: Stage) -> bool:
        """Scale a stage from zero to one without a manifest, and return whether that was done.

        This is for a pool whose manifest cannot be built or applied. Replicas that someone else owns stay.
        """
        existing = self.deployments.get(stage)
        if not existing or existing.replicas or not existing.operator_owns_replicas:
            return False
        self._cache.record_write(Kind.DEPLOYMENT, existing.name, self._kube.set_replicas(existing, 1))
        return True

    def patch_pod(self, name: str, metadata: Json) -> None:
        with contextlib.suppress(ApiNotFound):
            self._cache.record_write(Kind.POD, name, self._kube.patch(Kind.POD, name, metadata))

    def evict(self, pod: Pod) -> None:
        with contextlib.suppress(ApiNotFound):
            self._kube.evict(pod.name, pod.meta.uid)

    def delete_all(self) -> None:
        self.delete_pdb()
        for deployment in self.deployments.values():
            self._delete(Kind.DEPLOYMENT, deployment)

    def _delete(self, kind: Kind, existing: Deployment | DisruptionBudget) -> None:
        self._kube.delete(kind, existing.name, existing.meta.uid)
        self._cache.record_write(kind, existing.name, None)
        self._attempts.pop((kind, existing.name), None)
