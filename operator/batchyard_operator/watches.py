"""kopf's part: watches that tell the loop what has changed, and the liveness endpoint.

Only event handlers are used. kopf's other kinds add finalizers, which block deletion once the operator
is gone.
"""

from typing import Any

import kopf

from batchyard_operator.kube.objects import OUR_PODS, WATCHED, Kind
from batchyard_operator.loop import ReconcileLoop

LIVENESS = "http://0.0.0.0:8080/healthz"


def watch(loop: ReconcileLoop, namespace: str) -> None:
    """Returns on SIGTERM or SIGINT."""
    settings = kopf.OperatorSettings()
    settings.scanning.disabled = True  # the Role does not allow listing CRDs and namespaces
    settings.posting.enabled = False  # the loop writes its own Events
    settings.watching.label_selectors["v1", Kind.POD.plural] = OUR_PODS
    # A watch starts with a listing, and each of the namespace's ConfigMaps may hold a megabyte.
    settings.watching.chunk_size = 25
    for kind in WATCHED:
        _forward(kind, loop)

    @kopf.on.probe(id="loop")
    async def loop_turns(**_: Any) -> str:
        if loop.stuck:
            raise kopf.PermanentError("the reconcile loop is stuck")
        return "running"

    kopf.run(settings=settings, standalone=True, namespaces=[namespace], liveness_endpoint=LIVENESS)


def _forward(kind: Kind, loop: ReconcileLoop) -> None:
    group, _, version = kind.api_version.rpartition("/")

    @kopf.on.event(group=group, version=version, plural=kind.plural, id=kind.plural)
    async def changed(event: kopf.RawEvent, **_: Any) -> None:
        loop.notice(kind, dict(event["object"]["metadata"]), gone=event["type"] == "DELETED")
