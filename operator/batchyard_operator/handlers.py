"""kopf's part: watches that mark the loop dirty, and the liveness endpoint.

Only event handlers are used. kopf's other kinds add finalizers, which block deletion once the operator
is gone.
"""

from typing import Any

import kopf

from batchyard.messages import Stage
from batchyard.resources import specs
from batchyard_operator.loop import Loop

LIVENESS = "http://0.0.0.0:8080/healthz"

_SUFFIXES = tuple(f"-{stage}" for stage in Stage)


def watch(loop: Loop, namespace: str) -> None:
    """Returns on SIGTERM or SIGINT."""
    settings = kopf.OperatorSettings()
    # The Role allows neither listing CRDs and namespaces nor posting Events.
    settings.scanning.disabled = True
    settings.posting.enabled = False
    _register(loop)
    kopf.run(settings=settings, standalone=True, namespaces=[namespace], liveness_endpoint=LIVENESS)


def _register(loop: Loop) -> None:
    @kopf.on.event(group=specs.GROUP, version=specs.VERSION, plural=specs.PLURAL)
    async def model_changed(**_: Any) -> None:
        loop.mark_dirty()

    # By name, not by label: a model also waits for someone else's Deployment to give up its name.
    @kopf.on.event(group="apps", version="v1", plural="deployments")
    async def deployment_changed(name: str | None, **_: Any) -> None:
        if name and name.endswith(_SUFFIXES):
            loop.mark_dirty()

    @kopf.on.probe(id="loop")
    async def loop_turns(**_: Any) -> str:
        if loop.stuck:
            raise kopf.PermanentError("the reconcile loop is stuck")
        return "running"
