"""Queues the Kubernetes Events that `kubectl describe` shows for a resource, and writes them."""

import contextlib
import hashlib
import logging
import secrets
from collections import deque
from datetime import UTC, datetime

from batchyard_operator.kube.client import ApiConflict, KubeClient
from batchyard_operator.kube.managed_fields import MANAGER
from batchyard_operator.kube.objects import CustomResource, Json, timestamp

log = logging.getLogger(__name__)

MAX_PENDING = 1000
MAX_MESSAGE_CHARACTERS = 1024


class EventRecorder:
    """A bounded queue of Events, which the loop thread owns. Each is also logged, so one may be lost."""

    def __init__(self, kube: KubeClient, namespace: str) -> None:
        self._kube, self._namespace = kube, namespace
        self._pending: deque[Json] = deque(maxlen=MAX_PENDING)

    @property
    def has_pending(self) -> bool:
        return bool(self._pending)

    def record(
        self,
        resource: CustomResource,
        reason: str,
        message: str,
        *,
        warning: bool = False,
        key: str | None = None,
    ) -> None:
        """Queue an Event. Two with the same `key` become one, even if an earlier operator wrote the first."""
        log.log(logging.WARNING if warning else logging.INFO, "%s %s: %s: %s", *resource.key, reason, message)
        suffix = hashlib.sha256(key.encode()).hexdigest()[:16] if key else secrets.token_hex(8)
        now = timestamp(datetime.now(UTC))
        self._pending.append(
            {
                "apiVersion": "v1",
                "kind": "Event",
                "metadata": {"name": f"{resource.name}.{suffix}"},
                "involvedObject": resource.reference | {"namespace": self._namespace},
                "type": "Warning" if warning else "Normal",
                "reason": reason,
                "message": message[:MAX_MESSAGE_CHARACTERS],
                "source": {"component": MANAGER},
                "reportingComponent": MANAGER,
                "firstTimestamp": now,
                "lastTimestamp": now,
                "count": 1,
            }
        )

    def write_oldest(self) -> None:
        """Write one Event. If that fails, the Event is dropped and is not tried again."""
        with contextlib.suppress(ApiConflict):
            self._kube.create(self._pending.popleft())
