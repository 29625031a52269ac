"""Writes a pool's Deployments, and only when one is not as it should be."""

import logging
from dataclasses import dataclass

from batchyard.errors import describe
from batchyard.messages import Stage
from batchyard_operator.cluster import Cluster, Refused
from batchyard_operator.namespace import Namespace
from batchyard_operator.objects import Deployment, Json, deployment_name

log = logging.getLogger(__name__)

RETRY_SECONDS = 30.0


@dataclass(frozen=True)
class _Attempt:
    manifest: Json
    left: Deployment | None
    """The Deployment as it stood afterwards."""
    refusal: str | None
    time: float


class Deployments:
    """Those of one pool, whose names the plan has found to be free or its own.

    The API server adds defaults and rewrites quantities, so a stored object cannot be compared with a
    manifest. Instead, a Deployment is right while it has the generation that applying this manifest left.
    A new operator therefore applies each one once, which the API server finds to change nothing.
    """

    def __init__(self, pool: str, cluster: Cluster, namespace: Namespace) -> None:
        self._names = {stage: deployment_name(pool, stage) for stage in Stage}
        self._cluster, self._namespace = cluster, namespace
        self._attempts: dict[str, _Attempt] = {}

    @property
    def live(self) -> dict[Stage, Deployment]:
        stored = self._namespace.deployments
        return {stage: stored[name] for stage, name in self._names.items() if name in stored}

    def ensure(self, manifest: Json, now: float) -> str | None:
        """Returns the API server's words if it refuses the manifest."""
        name = manifest["metadata"]["name"]
        live, last = self._namespace.deployments.get(name), self._attempts.get(name)
        unchanged = last and (last.manifest, last.left) == (manifest, live)
        if last and unchanged and (not last.refusal or now - last.time < RETRY_SECONDS):
            return last.refusal
        try:
            # Force only what we know to be ours: someone may have taken the name since it was read.
            applied = self._cluster.apply(manifest, force=live is not None)
        except Refused as error:
            self._attempts[name] = _Attempt(manifest, live, describe(error), now)
            return describe(error)
        if applied != live:
            log.info("applied Deployment %s, replicas: %d", name, applied.replicas)
        self._namespace.record(name, applied)
        self._attempts[name] = _Attempt(manifest, applied, None, now)
        return None

    def remove(self) -> None:
        for deployment in self.live.values():
            self._cluster.delete(deployment)
            self._namespace.record(deployment.name, None)
            log.info("deleted Deployment %s", deployment.name)
