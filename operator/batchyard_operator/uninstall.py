"""`batchyard-operator uninstall`, which the chart runs before it is deleted.

Pools' pods belong to their resources, which outlast the release. Left alone they would serve no one, and
would hold their GPUs and the release's volume.
"""

import contextlib
import logging
import time
from collections.abc import Callable
from datetime import UTC, datetime

from batchyard_operator.kube.client import ApiConflict, ApiNotFound, KubeClient
from batchyard_operator.kube.objects import CustomResource, Json, Kind, owner_of
from batchyard_operator.status import serialization
from batchyard_operator.status.rules import stalled

log = logging.getLogger(__name__)

OPERATOR = "batchyard-operator"
PATIENCE_SECONDS = 60
"""For each wait. A pod on a lost node never goes, and must not keep the release installed."""

_UNINSTALLED = stalled(
    "Uninstalled", "Batchyard was uninstalled from this namespace. Install it to serve again"
)


def run(cluster: KubeClient) -> None:
    if operator := cluster.get(Kind.DEPLOYMENT, OPERATOR):  # first, or it would put everything back
        _delete(cluster, Kind.DEPLOYMENT, operator)
        _wait(lambda: not cluster.get(Kind.DEPLOYMENT, OPERATOR))
    for kind in (Kind.BUDGET, Kind.DEPLOYMENT):
        for body in [each for each in cluster.list(kind) if owner_of(each["metadata"])]:
            _delete(cluster, kind, body)
    for kind in (Kind.MODEL, Kind.POOL):
        with contextlib.suppress(ApiNotFound):  # an old release has no such CRD
            for resource in [CustomResource.of(kind, body) for body in cluster.list(kind)]:
                _mark(cluster, resource)
    _wait(lambda: not any(cluster.list(Kind.POD)))


def _delete(cluster: KubeClient, kind: Kind, body: Json) -> None:
    metadata = body["metadata"]
    log.info("deleting the %s %s", kind.title, metadata["name"])
    with contextlib.suppress(ApiNotFound):
        cluster.delete(kind, metadata["name"], metadata["uid"], pods_first=metadata["name"] == OPERATOR)


def _mark(cluster: KubeClient, resource: CustomResource) -> None:
    """The record of what served is kept, for the next operator."""
    new = resource.status | serialization.build(resource, _UNINSTALLED, {}, datetime.now(UTC))
    with contextlib.suppress(ApiNotFound, ApiConflict):
        cluster.write_status(resource, new)


def _wait(is_done: Callable[[], bool]) -> None:
    end = time.monotonic() + PATIENCE_SECONDS
    while not is_done() and time.monotonic() < end:
        time.sleep(0.5)
