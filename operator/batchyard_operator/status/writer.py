"""Queues the statuses that have changed, and writes them to the API server."""

import logging
import math
from collections import OrderedDict
from collections.abc import Callable, Container
from datetime import UTC, datetime
from typing import NamedTuple

from batchyard_operator.kube.client import ApiRefused, ApiServerError, KubeClient
from batchyard_operator.kube.events import EventRecorder
from batchyard_operator.kube.objects import CustomResource, Json
from batchyard_operator.status.conditions import Condition
from batchyard_operator.status.serialization import NEWER_FIELDS, build_status, deserves_event, differs

log = logging.getLogger(__name__)

OLD_CRD_SECONDS = 60
"""How long statuses are written without their newer fields after the API server has refused one of those."""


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

    def __init__(self, kube: KubeClient, events: EventRecorder, clock: Callable[[], float]) -> None:
        self._kube, self._events, self._clock = kube, events, clock
        self._old_crd_until = -math.inf
        self._pending: OrderedDict[str, StatusUpdate] = OrderedDict()

    @property
    def has_pending(self) -> bool:
        return bool(self._pending)

    def enqueue(self, update: StatusUpdate) -> None:
        """Replace the resource's queued status. Nothing is queued if it already has this status."""
        uid = update.resource.meta.uid
        self._pending.pop(uid, None)
        if differs(update.resource.status, self._storable(update)):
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

    def _storable(self, update: StatusUpdate) -> Json:
        status = update.to_json()
        if self._clock() < self._old_crd_until:
            return {key: value for key, value in status.items() if key not in NEWER_FIELDS}
        return status

    def _write(self, update: StatusUpdate) -> None:
        resource, condition, status = update.resource, update.condition, self._storable(update)
        if not differs(resource.status, status):
            return
        try:
            self._kube.write_status(resource, status)
        except ApiRefused as error:
            # An outdated CRD refuses the whole status. The rest of it still records the serving revision.
            newer = NEWER_FIELDS & status.keys()
            if not any(f".status.{key}: field not declared" in str(error) for key in newer):
                raise
            log.warning(
                "the CRDs are outdated, so a restart would begin each rollout again: apply this version's"
            )
            self._old_crd_until = self._clock() + OLD_CRD_SECONDS
            self._write(update)
            return
        if deserves_event(resource.status, condition):
            self._events.record(resource, condition.reason, condition.message, warning=condition.is_warning)
        elif status["conditions"] != resource.status.get("conditions"):
            log.info("%s %s is %s: %s", *resource.key, condition.type, condition.message)
        resource.status = status
