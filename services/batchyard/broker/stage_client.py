"""What a stage process asks of Redis."""

import itertools
import threading
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import redis

from batchyard.broker import connection
from batchyard.broker.links import Link
from batchyard.errors import BrokerUnavailable, LoadError
from batchyard.messages import (
    Blame,
    LoadCommand,
    OtherDomains,
    Payload,
    ProcessReport,
    Queue,
    QueueEntry,
    QueueHead,
    Reply,
    Revision,
    Stage,
)

REPORT_TTL_MS = 10_000
"""How long a process's last report stands."""
SCRIPT_BYTES = 64 * 2**20
"""Results go in parts, since Redis drops a client whose one command passes 1 GiB."""

_payloads = msgspec.msgpack.Decoder(Payload)


class QueueSnapshot(NamedTuple):
    now: float
    """On our monotonic clock, as the times of `queues` are."""
    queues: list[QueueHead]
    downstream_bytes: dict[Queue, int]
    """The bytes of tensors in each queue of the following stage that our place feeds."""
    downstream_lengths: dict[Queue, int]
    local_consumers: int
    """The processes of the following stage that share our shared-memory folder, and want tensors."""
    registry_version: str | None
    has_commands: bool


class ClaimedItem(NamedTuple):
    item: str
    payload: Payload
    waited_ms: int
    local_consumers: int
    """As in a snapshot, but at the moment of the claim."""


class HeartbeatReply(NamedTuple):
    registry_version: str | None
    """The registry's."""
    commands: list[LoadCommand]
    has_work: bool
    """Items wait for this process, or it holds some."""
    other_domains: OtherDomains


class DrainStatus(NamedTuple):
    """The items that only a process which is stopping can read."""

    has_queued: bool
    incoming: set[str]
    """Those that the preceding stage holds at this place."""


class ForwardedItem(NamedTuple):
    """An item on its way to a queue of the following stage. It keeps its priority and its deadline."""

    entry: QueueEntry
    queue: Queue
    payload: Payload


class StageClient:
    """One process's access to one stage of one pool. Threads may share it."""

    def __init__(
        self, url: str, password: str | None, pool: str, stage: Stage, place: str, process: str
    ) -> None:
        self._redis = connection.connect(redis.Redis, url, password)
        self._link = Link(self._redis)
        self.pool, self.stage, self.shm_domain, self.process = pool, stage, place, process
        self._following = stage.next_stage or ""
        self._preceding = next((each for each in Stage if each.next_stage is stage), "")
        self._numbers, self._open, self._lock = itertools.count(1), set[int](), threading.Lock()
        self.wakeup_queue = connection.BELL.format(process=self.process)
        """The list on which a call arrives when there is news. To a Celery worker, it is its queue."""

    def snapshot(self) -> QueueSnapshot:
        """The queues that this process can read. Until it claims, more work rings its bell."""
        then, version, orders, neighbours, queues, ahead = self._run("queue_snapshot", self._following)
        now = time.monotonic()

        def read(name: bytes, length: int, ticket: bytes, since: bytes) -> QueueHead:
            front = _read_ticket(ticket)
            times = (now + (each - then) / 1000 for each in (int(since), front.deadline))
            return QueueHead(_read_queue(name), length, front, *times)

        return QueueSnapshot(
            now,
            [read(*each) for each in queues],
            {_read_queue(name): int(nbytes) for name, nbytes, _ in ahead},
            {_read_queue(name): length for name, _, length in ahead},
            neighbours,
            version.decode() if version else None,
            bool(orders),
        )

    @connection.reaching_redis()
    def peek(self, waiting: QueueHead, depth: int) -> list[QueueEntry]:
        """Those at the front of a queue, in their order of service. Never none, though they may be taken."""
        if min(depth, waiting.length) == 1:
            return [waiting.front]
        key = connection.QUEUE.format(
            pool=self.pool, stage=self.stage, name=connection.queue_name(waiting.queue)
        )
        tickets = self._link.call("ZRANGE", key, 0, depth - 1)
        return [_read_ticket(ticket) for ticket in tickets] or [waiting.front]

    def open_claim(self) -> int:
        """A number to claim under. Whatever is held under it after `close_claim` counts as lost.

        So nothing is stranded by a claim whose answer never came, or by results that could not be sent.
        """
        with self._lock:
            self._open.add(number := next(self._numbers))
        return number

    def close_claim(self, number: int) -> None:
        with self._lock:
            self._open.remove(number)

    def claim(self, number: int, queue: Queue, tickets: Sequence[QueueEntry]) -> list[ClaimedItem]:
        """The items that this process won. Others may have been quicker."""
        asked = (f"{t.item}:{t.size}:{t.nbytes}:{t.priority}:{t.deadline}" for t in tickets)
        won = self._run(
            "claim", self._preceding, self._following, number, connection.queue_name(queue), *asked
        )
        return [ClaimedItem(item.decode(), _payloads.decode(body), *rest) for item, body, *rest in won]

    def commit(self, outcomes: Sequence[ForwardedItem | Reply]) -> list[str]:
        """Lets go of claimed items, and returns those that no caller waits for any more."""
        abandoned, fields, nbytes = [], list[object](), 0
        for number, outcome in enumerate(outcomes, 1):
            if isinstance(outcome, Reply):
                fields += [outcome.item, "", 0, 0, body := connection.encode(outcome)]
            else:
                ticket, queue, body = outcome.entry, outcome.queue, connection.encode(outcome.payload)
                fields += [ticket.item, connection.queue_name(queue), ticket.size, ticket.nbytes, body]
            nbytes += len(body)
            if nbytes >= SCRIPT_BYTES or number == len(outcomes):
                abandoned += self._run("commit", self._following, *fields)
                fields, nbytes = [], 0
        return [item.decode() for item in abandoned]

    def emit_chunks(self, claim: int, items: Sequence[str], chunks: Sequence[ForwardedItem]) -> set[str]:
        """Sends on chunks of claimed items, and puts those under `claim`. Returns any no longer held."""
        fields, nbytes = list[object](), 0
        for each in chunks:
            ticket, body = each.entry, connection.encode(each.payload)
            fields += [ticket.item, connection.queue_name(each.queue), ticket.size, ticket.nbytes, body]
            if (nbytes := nbytes + len(body)) >= SCRIPT_BYTES:
                self._run("emit_chunks", self._following, claim, 0, *fields)
                fields, nbytes = [], 0
        gone = self._run("emit_chunks", self._following, claim, len(items), *items, *fields)
        return {item.decode() for item in gone}

    def requeue(self, items: Sequence[str]) -> None:
        self._run("requeue", *items)

    def heartbeat(self, report: ProcessReport) -> HeartbeatReply:
        """Says that this process is alive, and looks for lost items. Each order comes once."""
        with self._lock:
            holds, oldest = bool(self._open), min(self._open, default=next(self._numbers))
        version, orders, waits, *elsewhere = self._run(
            "heartbeat",
            connection.encode(report),
            REPORT_TTL_MS,
            oldest,
            int(report.takes_more),
            self._following,
        )
        return HeartbeatReply(
            version.decode() if version else None,
            [msgspec.msgpack.decode(order, type=LoadCommand) for order in orders],
            holds or bool(waits),
            OtherDomains(*elsewhere),
        )

    @connection.reaching_redis()
    def peer_reports(self) -> list[ProcessReport]:
        """The reports of this stage's live processes, this one among them."""
        survey = connection.read_survey(self._link.run("pool_snapshot", self.pool, *Stage))
        return [report for report in survey.reports if report.stage is self.stage]

    def drain(self) -> DrainStatus:
        """From now on, the preceding stage sends nothing that only this process could read."""
        waits, coming = self._run("drain", self._preceding)
        return DrainStatus(bool(waits), {item.decode() for item in coming})

    def deregister(self) -> None:
        self._run("deregister", f"the {self.stage} process was stopped", Blame.NONE, "", Blame.NONE)

    def notify(self) -> None:
        self._run("notify")

    @connection.reaching_redis()
    def wait_for_wakeup(self, seconds: float = connection.BLOCK_SECONDS) -> bool:
        """Blocks until the bell rings, or for so long. Says whether it rang."""
        return self._link.call("BRPOP", self.wakeup_queue, seconds) is not None

    @connection.reaching_redis()
    def read_registry(self) -> connection.PublishedRegistry | None:
        return connection.read_registry(self._redis.hmget(connection.REGISTRY, ["version", "models"]))

    def read_revision(self, id: str) -> Revision:
        return msgspec.json.decode(
            self._get(connection.REVISION.format(id=id), f"revision {id}"), type=Revision
        )

    def read_files(self, source: str) -> dict[str, bytes]:
        """Those of a pinned `configmap://` source."""
        body = self._get(connection.FILES.format(source=source), source)
        return msgspec.msgpack.decode(body, type=dict[str, bytes])

    @connection.reaching_redis()
    def finished_items(self, items: list[str]) -> set[str]:
        """Which of these items have been answered, cancelled or outlived by their deadline."""
        with self._redis.pipeline(transaction=False) as pipeline:
            for item in items:
                pipeline.exists(connection.ITEM.format(id=item))
            return {item for item, exists in zip(items, pipeline.execute(), strict=True) if not exists}

    @connection.reaching_redis()
    def _get(self, key: str, what: str) -> Any:
        with self._redis.pipeline(transaction=False) as pipeline:  # a full Redis refuses transactions
            pipeline.get(key)
            pipeline.exists(connection.REGISTRY)
            body, is_published = pipeline.execute()
        if body is None and not is_published:
            raise BrokerUnavailable("Redis has lost the registry, and it has not been put back yet")
        if body is None:
            raise LoadError(f"{what} is no longer in the registry")
        return body

    @connection.reaching_redis()
    def _run(self, script: str, *arguments: Any) -> Any:
        return self._link.run(script, self.pool, self.stage, self.shm_domain, self.process, *arguments)


def _read_queue(name: bytes) -> Queue:
    return Queue(*name.decode().split("/", 2))


def _read_ticket(text: bytes) -> QueueEntry:
    item, size, nbytes, priority, deadline = text.split(b":")
    return QueueEntry(item.decode(), int(size), int(nbytes), int(priority), int(deadline))
