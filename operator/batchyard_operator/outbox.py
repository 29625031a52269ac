"""The statuses that are still to be written. They go out a few at a time, between publications."""

import logging
from collections import OrderedDict
from collections.abc import Container
from datetime import UTC, datetime

from batchyard_operator import status
from batchyard_operator.cluster import Cluster, ClusterError, Refused
from batchyard_operator.events import Events
from batchyard_operator.namespace import UPGRADE_CRDS
from batchyard_operator.objects import Json, Resource
from batchyard_operator.verdicts import Verdict

log = logging.getLogger(__name__)

RETRY_SECONDS = 30.0


class Outbox:
    def __init__(self, cluster: Cluster, events: Events) -> None:
        self._cluster, self._events = cluster, events
        self._waiting: OrderedDict[str, tuple[Resource, Verdict, Json]] = OrderedDict()
        self._old_crd_seen: float | None = None

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def put(self, resource: Resource, verdict: Verdict, fields: Json) -> None:
        """Replaces whatever waits for this resource. Nothing waits if it has this status already."""
        self._waiting.pop(resource.stamp.uid, None)
        if status.differs(resource.status, status.build(resource, verdict, fields, datetime.now(UTC))):
            self._waiting[resource.stamp.uid] = resource, verdict, fields

    def keep(self, uids: Container[str]) -> None:
        for uid in [uid for uid in self._waiting if uid not in uids]:
            del self._waiting[uid]

    def send(self, now: float) -> None:
        """Writes the latest one, so that a new model does not wait behind a backlog."""
        uid, waiting = self._waiting.popitem()
        try:
            self._write(*waiting, now)
        except ClusterError:
            self._waiting[uid] = waiting
            self._waiting.move_to_end(uid, last=False)
            raise

    def _write(self, resource: Resource, verdict: Verdict, fields: Json, now: float) -> None:
        new = status.build(resource, verdict, fields, datetime.now(UTC))
        if self._old_crd_seen is not None and now - self._old_crd_seen < RETRY_SECONDS:
            new.pop(status.SERVING, None)
        if not status.differs(resource.status, new):
            return
        try:
            self._cluster.write_status(resource, new)
        except Refused as error:
            if status.SERVING not in new or f".status.{status.SERVING}" not in str(error):
                raise
            if self._old_crd_seen is None:
                log.warning(
                    "the InferenceModel CRD is old, as Helm never upgrades CRDs. Run: %s", UPGRADE_CRDS
                )
            self._old_crd_seen = now
            self._write(resource, verdict, fields, now)
        else:
            if status.is_news(resource.status, verdict):
                self._events.tell(resource, verdict.reason, verdict.message, warning=verdict.is_bad)
            elif new["conditions"] != resource.status.get("conditions"):
                log.info("%s %s is %s: %s", *resource.key, verdict.phase, verdict.message)
            resource.status = new
