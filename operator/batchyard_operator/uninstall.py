"""`batchyard-operator uninstall`, which the chart runs as a pre-delete hook.

A pool's Deployments belong to the user's resources, which outlast the Helm release. Without this hook their
pods would serve no one, and would keep holding their GPUs and the release's volume.
"""

import contextlib
import logging
import time
from collections.abc import Callable
from datetime import UTC, datetime

from batchyard_operator.kube.client import ApiConflict, ApiNotFound, KubeClient
from batchyard_operator.kube.objects import CustomResource, Json, Kind, owner_of
from batchyard_operator.status.conditions import stalled
from batchyard_operator.status.serialization import build_status

log = logging.getLogger(__name__)

OPERATOR = "batchyard-operator"
WAIT_SECONDS = 60
"""The limit on each wait. A pod on a lost node never goes away, and must not keep the release installed."""

_UNINSTALLED = stalled(
    "Uninstalled", "Batchyard was uninstalled from this namespace. Install it to serve again"
)


def run(kube: KubeClient) -> None:
    # The operator goes first, or it would put everything back.
    if operator := kube.get(Kind.DEPLOYMENT, OPERATOR):
        _delete(kube, Kind.DEPLOYMENT, operator)
        _wait_until(lambda: not kube.get(Kind.DEPLOYMENT, OPERATOR))
    for kind in (Kind.PDB, Kind.DEPLOYMENT):
        for body in [each for each in kube.list(kind) if owner_of(each["metadata"])]:
            _delete(kube, kind, body)
    for kind in (Kind.MODEL, Kind.POOL):
        with contextlib.suppress(ApiNotFound):  # The user may have deleted the CRDs already.
            for resource in [CustomResource.from_json(kind, body) for body in kube.list(kind)]:
                _mark_uninstalled(kube, resource)
    _wait_until(lambda: not any(kube.list(Kind.POD)))


def _delete(kube: KubeClient, kind: Kind, body: Json) -> None:
    metadata = body["metadata"]
    log.info("deleting the %s %s", kind.title, metadata["name"])
    with contextlib.suppress(ApiNotFound):
        kube.delete(kind, metadata["name"], metadata["uid"], pods_first=metadata["name"] == OPERATOR)


def _mark_uninstalled(kube: KubeClient, resource: CustomResource) -> None:
    """Replace the conditions. The other fields stay, so that the next operator serves the same revision."""
    status = resource.status | build_status(resource, _UNINSTALLED, {}, datetime.now(UTC))
    with contextlib.suppress(ApiNotFound, ApiConflict):
        kube.write_status(resource, status)


def _wait_until(is_done: Callable[[], bool]) -> None:
    deadline = time.monotonic() + WAIT_SECONDS
    while not is_done() and time.monotonic() < deadline:
        time.sleep(0.5)
