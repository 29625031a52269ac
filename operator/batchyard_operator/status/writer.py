"""The statuses that are still to be written. They go out a few at a time, between publications."""

import logging
from collections import OrderedDict
from collections.abc import Container
from datetime import UTC, datetime

from batchyard_operator.kube.cache import UPGRADE_CRDS
from batchyard_operator.kube.client import ApiRefused, ApiServerError, KubeClient
from batchyard_operator.kube.events import EventRecorder
from batchyard_operator.kube.objects import SERVING, CustomResource, Json
from batchyard_operator.status import serialization
from batchyard_operator.status.rules import Condition

log = logging.getLogger(__name__)

RETRY_SECONDS = 30.0


class StatusWriter:
    def __init__(self, cluster: KubeClient, events: EventRecorder) -> None:
        self._cluster, self._events = cluster, events
        self._waiting: OrderedDict[str, tuple[CustomResource, Condition, Json]] = OrderedDict()
        self._old_crd_seen: float | None = None

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def put(self, resource: CustomResource, verdict: Condition, fields: Json) -> None:
        """Replaces whatever waits for this resource. Nothing waits if it has this status already."""
        self._waiting.pop(resource.stamp.uid, None)
        if serialization.differs(
            resource.status, serialization.build(resource, verdict, fields, datetime.now(UTC))
        ):
            self._waiting[resource.stamp.uid] = resource, verdict, fields

    def keep(self, uids: Container[str]) -> None:
        for uid in [uid for uid in self._waiting if uid not in uids]:
            del self._waiting[uid]

    def send(self, now: float) -> None:
        """Writes the latest one, so that a new model does not wait behind a backlog."""
        uid, waiting = self._waiting.popitem()
        try:
            self._write(*waiting, now)
        except ApiServerError:
            self._waiting[uid] = waiting
            self._waiting.move_to_end(uid, last=False)
            raise

    def _write(self, resource: CustomResource, verdict: Condition, fields: Json, now: float) -> None:
        new = serialization.build(resource, verdict, fields, datetime.now(UTC))
        if self._old_crd_seen is not None and now - self._old_crd_seen < RETRY_SECONDS:
            new.pop(SERVING, None)
        if not serialization.differs(resource.status, new):
            return
        try:
            self._cluster.write_status(resource, new)
        except ApiRefused as error:
            if SERVING not in new or f".status.{SERVING}" not in str(error):
                raise
            if self._old_crd_seen is None:
                log.warning(
                    "the InferenceModel CRD is old, as Helm never upgrades CRDs. Run: %s", UPGRADE_CRDS
                )
            self._old_crd_seen = now
            self._write(resource, verdict, fields, now)
        else:
            if serialization.is_news(resource.status, verdict):
                self._events.tell(resource, verdict.reason, verdict.message, warning=verdict.is_bad)
            elif new["conditions"] != resource.status.get("conditions"):
                log.info("%s %s is %s: %s", *resource.key, verdict.phase, verdict.message)
            resource.status = new
