"""Queues the statuses that have changed, and writes them to the API server."""

import logging
from collections import OrderedDict
from collections.abc import Container
from datetime import UTC, datetime
from typing import NamedTuple

from batchyard_operator.kube.client import ApiServerError, KubeClient
from batchyard_operator.kube.events import EventRecorder
from batchyard_operator.kube.objects import CustomResource, Json
from batchyard_operator.status.conditions import Condition
from batchyard_operator.status.serialization import build_status, deserves_event, differs

log = logging.getLogger(__name__)


class StatusUpdate(NamedTuple):
    resource: CustomResource
    condition: Condition
    fields: Json
    """The fields of the status other than its conditions."""

    def to_json(self) -> Json:
        return build_status(self.resource, self.condition, self.fields, datetime.now(UTC))


class StatusWriter:
    """A queue that holds at most one status for each resource. The loop thread owns it.

    The reconciler writes only a few statuses in each pass, so that a thousand of them do not delay the next
    publication of the registry. The newest goes first, so that a new model does not wait behind a backlog.
    """

    def __init__(self, kube: KubeClient, events: EventRecorder) -> None:
        self._kube, self._events = kube, events
        self._pending: OrderedDict[str, StatusUpdate] = OrderedDict()

    @property
    def has_pending(self) -> bool:
        return bool(self._pending)

    def enqueue(self, update: StatusUpdate) -> None:
        """Replace the resource's queued status. Nothing is queued if it already has this status."""
        uid = update.resource.meta.uid
        self._pending.pop(uid, None)
        if differs(update.resource.status, update.to_json()):
            self._pending[uid] = update

    def retain(self, uids: Container[str]) -> None:
        """Drop the queued statuses of all other resources, which have been deleted."""
        for uid in [uid for uid in self._pending if uid not in uids]:
            del self._pending[uid]

    def write_newest(self) -> None:
        """Write one status. If that fails, it is put last in line so that it blocks no other."""
        uid, update = self._pending.popitem()
        try:
            self._write(update)
        except ApiServerError:
            self._pending[uid] = update
            self._pending.move_to_end(uid, last=False)
            raise

    def _write(self, update: StatusUpdate) -> None:
        resource, condition, status = update.resource, update.condition, update.to_json()
        if not differs(resource.status, status):
            return
        self._kube.write_status(resource, status)
        if deserves_event(resource.status, condition):
            self._events.record(resource, condition.reason, condition.message, warning=condition.is_warning)
        elif status["conditions"] != resource.status.get("conditions"):
            log.info("%s %s is %s: %s", *resource.key, condition.type, condition.message)
        resource.status = status
