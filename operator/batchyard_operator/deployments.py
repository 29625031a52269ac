"""Keeps the pools' Deployments as they should be, and writes only when one is not."""

import logging
from dataclasses import dataclass

from batchyard.errors import describe
from batchyard_operator.cluster import Cluster, Refused
from batchyard_operator.objects import Deployment, Json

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
    """The namespace's Deployments as last listed, with our own writes since.

    The API server adds defaults and rewrites quantities, so a stored object cannot be compared with a
    manifest. Instead, a Deployment is right while it has the generation that applying this manifest left.
    A new operator therefore applies each one once, which the API server finds to change nothing.
    """

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._live: dict[str, Deployment] = {}
        self._attempts: dict[str, _Attempt] = {}

    def refresh(self, wanted: set[str]) -> None:
        """Lists them again, and forgets all but those with the `wanted` names."""
        self._live = {each.name: each for each in self._cluster.deployments() if each.name in wanted}
        self._attempts = {name: attempt for name, attempt in self._attempts.items() if name in wanted}

    def replicas(self, name: str) -> int:
        return self._live[name].replicas if name in self._live else 0

    def is_foreign(self, name: str, model: str) -> bool:
        return name in self._live and self._live[name].model != model

    def ensure(self, manifest: Json, now: float) -> str | None:
        """Returns the API server's words if it refuses the manifest."""
        name = manifest["metadata"]["name"]
        live, last = self._live.get(name), self._attempts.get(name)
        unchanged = last and (last.manifest, last.left) == (manifest, live)
        if last and unchanged and (not last.refusal or now - last.time < RETRY_SECONDS):
            return last.refusal
        refusal = None
        try:
            # Force only what we know to be ours: someone may have taken the name since the listing.
            applied = self._live[name] = self._cluster.apply(manifest, force=live is not None)
        except Refused as error:
            refusal = describe(error)
        else:
            if applied != live:
                log.info("applied Deployment %s, replicas: %d", name, applied.replicas)
        self._attempts[name] = _Attempt(manifest, self._live.get(name), refusal, now)
        return refusal

    def remove(self, name: str, model: str) -> None:
        if name in self._live and not self.is_foreign(name, model):
            self._cluster.delete(self._live.pop(name))
            log.info("deleted Deployment %s", name)
