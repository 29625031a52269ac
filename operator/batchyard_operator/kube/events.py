"""The Events that are still to be written. They tell a resource's story, and nothing depends on them."""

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

MOST_WAITING = 1000
LONGEST_MESSAGE = 1024


class EventRecorder:
    def __init__(self, cluster: KubeClient, namespace: str) -> None:
        self._cluster, self._namespace = cluster, namespace
        self._waiting: deque[Json] = deque(maxlen=MOST_WAITING)

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def tell(
        self,
        resource: CustomResource,
        reason: str,
        message: str,
        *,
        warning: bool = False,
        about: str | None = None,
    ) -> None:
        """Two `about` the same thing are one Event, even if another operator wrote the first."""
        log.log(logging.WARNING if warning else logging.INFO, "%s %s: %s: %s", *resource.key, reason, message)
        suffix = hashlib.sha256(about.encode()).hexdigest()[:16] if about else secrets.token_hex(8)
        now = timestamp(datetime.now(UTC))
        self._waiting.append(
            {
                "apiVersion": "v1",
                "kind": "Event",
                "metadata": {"name": f"{resource.name}.{suffix}"},
                "involvedObject": resource.reference | {"namespace": self._namespace},
                "type": "Warning" if warning else "Normal",
                "reason": reason,
                "message": message[:LONGEST_MESSAGE],
                "source": {"component": MANAGER},
                "reportingComponent": MANAGER,
                "firstTimestamp": now,
                "lastTimestamp": now,
                "count": 1,
            }
        )

    def send(self) -> None:
        """Writes the oldest. One that cannot be written is dropped: the log has it."""
        with contextlib.suppress(ApiConflict):
            self._cluster.create(self._waiting.popleft())
