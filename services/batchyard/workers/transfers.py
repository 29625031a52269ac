"""Moves a worker's large inputs and answers on a second thread, so that other models are served meanwhile."""

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from batchyard.broker.stage_client import StageClient
from batchyard.errors import BrokerUnavailable
from batchyard.messages import Reply
from batchyard.stage.consumer import BatchGrant, QueueConsumer
from batchyard.stage.jobs import Job, Outcome
from batchyard.workers.processor import LoadedProcessor


class ClaimedGroup(NamedTuple):
    """The items that a worker runs in one turn."""

    grant: BatchGrant[LoadedProcessor]
    jobs: list[Job]
    seconds: float
    """The time that the group should take."""


class GroupTransfers:
    """Reads each group's stored inputs, and commits each group. Large transfers use the thread if it is free.

    Moving tens of megabytes through Redis takes about as long as processing them. Meanwhile the worker can
    serve other models, but must pass over `busy_revision`, so that its data does not pile up in the memory.
    The worker is notified when the transfer has ended. Only the main thread calls the public methods.
    """

    def __init__(self, consumer: QueueConsumer, client: StageClient) -> None:
        self._consumer, self._client = consumer, client
        self._thread = ThreadPoolExecutor(1, "transfer")
        self._running: tuple[str, Future[ClaimedGroup | None]] | None = None

    @property
    def busy_revision(self) -> str | None:
        """The revision whose transfer has been started on the other thread, and has yet to be collected."""
        return self._running[0] if self._running else None

    @property
    def has_ended(self) -> bool:
        """Whether `collect` would end a transfer without waiting."""
        return self._running is not None and self._running[1].done()

    def read(self, group: ClaimedGroup) -> ClaimedGroup | None:
        """Return the group with its inputs. If the other thread reads them, `collect` returns it instead."""
        if not any(job.stored_input for job in group.jobs):
            return group
        return self._run(
            group.grant.revision.id, lambda: group._replace(jobs=self._consumer.read_inputs(group.jobs))
        )

    def commit(
        self, revision: str, claim: int, outcomes: Sequence[Outcome], unstarted: Sequence[Job]
    ) -> None:
        if any(isinstance(each, Reply) and each.stored_bytes for each in outcomes):
            self._run(revision, partial(self._consumer.commit, claim, outcomes, unstarted))
        else:
            self._consumer.commit(claim, outcomes, unstarted)

    def collect(self) -> ClaimedGroup | None:
        """Wait for the other thread, and raise any error that it met. Return the group that it has read."""
        running, self._running = self._running, None
        return running[1].result() if running else None

    def _run(self, revision: str, transfer: Callable[[], ClaimedGroup | None]) -> ClaimedGroup | None:
        if self._running:
            return transfer()
        self._running = revision, self._thread.submit(transfer)
        self._running[1].add_done_callback(self._notify)
        return None

    def _notify(self, _: object) -> None:
        with contextlib.suppress(BrokerUnavailable):  # The worker collects before it ends its Celery task.
            self._client.notify()
