"""The Redis client of a preprocess, infer or postprocess process. Start reading at `StageClient`."""

import itertools
import threading
import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from batchyard.broker import connection, encoding
from batchyard.broker.connection_group import ConnectionGroup
from batchyard.broker.encoding import (
    PublishedRegistry,
    decode_entry,
    decode_queue,
    encode_entry,
    encode_queue,
)
from batchyard.broker.large_bodies import BodyReader
from batchyard.broker.raw_connections import RawConnections
from batchyard.broker.stored_answers import AnswerWriter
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
"""How long Redis keeps a process's latest report."""
MAX_SCRIPT_BYTES = 64 * 2**20
"""Results are sent in parts of about this size, because Redis drops a client whose command exceeds 1 GiB."""

_payload_decoder = msgspec.msgpack.Decoder(Payload)


class ClaimedItem(NamedTuple):
    """An item or a block that this process has taken from a queue, and must commit or requeue."""

    item: str
    payload: Payload
    waited_ms: int
    local_receivers: int
    """The same count as in a `QueueSnapshot`, but at the moment of the claim."""


class LoneClaim(NamedTuple):
    """The only entry that was waiting, which a snapshot has claimed. The caller must close the claim."""

    head: QueueHead
    number: int
    item: ClaimedItem


class QueueSnapshot(NamedTuple):
    """What a process needs to know to choose its next batch."""

    now: float
    """When the snapshot was taken, on this process's monotonic clock. The times in `queues` use it too."""
    queues: list[QueueHead]
    """The non-empty queues that this process can read."""
    downstream_bytes: dict[Queue, int]
    """The bytes of tensors in each of the next stage's queues that this process can add to."""
    downstream_lengths: dict[Queue, int]
    """The number of items in each of those queues."""
    local_receivers: int
    """How many processes of the next stage are in this process's shm domain and accept tensors."""
    registry_version: str | None
    has_commands: bool
    """Whether load commands are waiting for the next heartbeat to fetch them."""
    lone: LoneClaim | None = None
    """If this is set, `queues` is empty."""


class HeartbeatReply(NamedTuple):
    """What Redis tells a process in return for its report."""

    registry_version: str | None
    commands: list[LoadCommand]
    has_work: bool
    """Whether items are queued for this process, or it has an open claim."""
    other_domains: OtherDomains
    has_older_stages: bool
    """Whether the pool has a live process of release 0.1.0, as it does during an upgrade."""


class DrainStatus(NamedTuple):
    """The work that a stopping process must still do, because no other process can reach its tensors."""

    has_queued: bool
    """Whether such items are queued now."""
    incoming: set[str]
    """The items that the previous stage is working on in this shm domain, and so may still send here."""


class ForwardedItem(NamedTuple):
    """An item on its way to a queue of the next stage.

    The item keeps the priority and the deadline that it was submitted with, whatever `entry` says.
    """

    entry: QueueEntry
    queue: Queue
    payload: Payload


class StageClient:
    """One process's access to the queues of one stage of one pool.

    A batch goes through `snapshot`, `open_claim`, `peek`, `claim`, `commit` and `close_claim`, in that order,
    while another thread calls `heartbeat` to renew the process's lease. Any thread may call any method.

    Of the processes that claim an item, exactly one gets it. Only that process can commit it, and only once.
    No command is ever retried, and a method raises `BrokerUnavailable` when Redis cannot be reached.
    """

    def __init__(
        self, url: str, password: str | None, pool: str, stage: Stage, shm_domain: str, process: str
    ) -> None:
        self.connections = ConnectionGroup(url, password)
        self._redis = self.connections.client()
        self._raw = RawConnections(self.connections, self._redis)
        self.pool, self.stage, self.shm_domain, self.process = pool, stage, shm_domain, process
        self.answers = AnswerWriter(self.connections, self._raw, (pool, stage, shm_domain, process))
        self.bodies = BodyReader(self.connections, self._raw, process)
        self.wakeup_queue = connection.WAKEUP_QUEUE.format(process=process)
        """The list on which this process is notified of new work. A Celery worker uses it as its queue."""
        self._next_stage = stage.next_stage or ""
        self._previous_stage = next((each for each in Stage if each.next_stage is stage), "")
        self._claim_numbers = itertools.count(1)
        self._open_claims: set[int] = set()
        self._claims_lock = threading.Lock()

    def snapshot(self, claim_lone_of: Collection[str] = ()) -> QueueSnapshot:
        """Read the heads of this process's queues. It is then notified of new work until it calls `claim`.

        If one entry is all that waits for this stage and the next, and its revision is in `claim_lone_of`,
        the snapshot also claims it, unless it is quarantined.
        """
        number, snapshot = self.open_claim(), None
        try:
            return (snapshot := self._read_snapshot(number, claim_lone_of))
        finally:
            if not (snapshot and snapshot.lone):
                self.close_claim(number)

    def _read_snapshot(self, claim: int, revisions: Collection[str]) -> QueueSnapshot:
        redis_now, version, has_commands, local_receivers, queues, downstream, claimed = self._run(
            "queue_snapshot", self._previous_stage, self._next_stage, claim, " ".join(revisions)
        )
        now = time.monotonic()

        def decode_head(name: bytes, length: int, entry: bytes, since: bytes) -> QueueHead:
            front = decode_entry(entry)
            local_times = (now + (ms - redis_now) / 1000 for ms in (int(since), front.deadline))
            return QueueHead(decode_queue(name), length, front, *local_times)

        heads = [decode_head(*each) for each in queues]
        lone_head = heads.pop() if claimed else None
        items = self._read_claimed(claimed)
        lone = LoneClaim(lone_head, claim, items[0]) if lone_head and items else None
        return QueueSnapshot(
            now,
            heads,
            {decode_queue(name): int(nbytes) for name, nbytes, _ in downstream},
            {decode_queue(name): length for name, _, length in downstream},
            local_receivers,
            version.decode() if version else None,
            bool(has_commands),
            lone,
        )

    def peek(self, head: QueueHead, depth: int) -> list[QueueEntry]:
        """Return up to `depth` entries from the front of a queue, in order, without claiming them.

        The list is never empty, although another process may have claimed its entries already.
        """
        if depth == 1 or head.length <= head.front.count:
            return [head.front]
        key = connection.QUEUE.format(pool=self.pool, stage=self.stage, name=encode_queue(head.queue))
        with self.connections.guard():
            entries: Any = self._raw.execute("ZRANGE", key, 0, depth - 1)
        return [decode_entry(entry) for entry in entries] or [head.front]

    def open_claim(self) -> int:
        """Return a new number to claim items under. Call `close_claim` with it when the work is over.

        Each heartbeat tells Redis the oldest open number, and items that are still claimed under an older one
        are reported lost. So no item is stranded when the answer to `claim` never arrives, or `commit` fails.
        """
        with self._claims_lock:
            self._open_claims.add(number := next(self._claim_numbers))
        return number

    def close_claim(self, number: int) -> None:
        with self._claims_lock:
            self._open_claims.remove(number)

    def claim(self, number: int, queue: Queue, entries: Sequence[QueueEntry]) -> list[ClaimedItem]:
        """Take the entries from a queue, and return the items that no other process took first."""
        return self.claim_from(number, {queue: entries})

    def claim_from(self, number: int, wanted: Mapping[Queue, Sequence[QueueEntry]]) -> list[ClaimedItem]:
        """Take entries from several queues in one script, and return the items that this process got."""
        arguments = list[object]()
        for queue, entries in wanted.items():
            arguments += [encode_queue(queue), len(entries), *map(encode_entry, entries)]
        return self._read_claimed(
            self._run("claim", self._previous_stage, self._next_stage, number, *arguments)
        )

    def _read_claimed(self, claimed: Sequence[Any]) -> list[ClaimedItem]:
        """Decode claimed items, and read the large bodies. Leave out any that was cancelled meanwhile."""
        items = []
        for id, body, waited_ms, local_receivers in claimed:
            item = id.decode()
            if body := body or self.bodies.read_body(item):
                items.append(ClaimedItem(item, _payload_decoder.decode(body), waited_ms, local_receivers))
        return items

    def commit(self, outcomes: Sequence[ForwardedItem | Reply]) -> list[str]:
        """Pass claimed items on to the next stage, or finish them with a reply.

        Return the ids of the items that Redis no longer has, such as those that were cancelled meanwhile.
        """
        abandoned, arguments, nbytes = [], list[object](), 0
        for number, outcome in enumerate(outcomes, 1):
            if isinstance(outcome, Reply):
                arguments += [outcome.item, "", 0, 0, body := encoding.encode(outcome)]
            else:
                entry, queue, body = outcome.entry, outcome.queue, encoding.encode(outcome.payload)
                arguments += [entry.item, encode_queue(queue), entry.size, entry.nbytes, body]
            nbytes += len(body)
            if nbytes >= MAX_SCRIPT_BYTES or number == len(outcomes):
                abandoned += self._run("commit", self._next_stage, *arguments)
                arguments, nbytes = [], 0
        return [item.decode() for item in abandoned]

    def emit_chunks(self, claim: int, items: Sequence[str], chunks: Sequence[ForwardedItem]) -> set[str]:
        """Pass chunks of streams on to the next stage, and move the streams' `items` to the number `claim`.

        Return those of the items that this process no longer has a claim on.
        """
        arguments, nbytes = list[object](), 0
        for chunk in chunks:
            entry, body = chunk.entry, encoding.encode(chunk.payload)
            arguments += [entry.item, encode_queue(chunk.queue), entry.size, entry.nbytes, body]
            if (nbytes := nbytes + len(body)) >= MAX_SCRIPT_BYTES:
                self._run("emit_chunks", self._next_stage, claim, 0, *arguments)
                arguments, nbytes = [], 0
        gone = self._run("emit_chunks", self._next_stage, claim, len(items), *items, *arguments)
        return {item.decode() for item in gone}

    def requeue(self, items: Sequence[str]) -> None:
        """Return claimed items, unprocessed, to their old positions in their queue."""
        self._run("requeue", *items)

    def heartbeat(self, report: ProcessReport) -> HeartbeatReply:
        """Renew this process's lease, store its report, and fetch its commands, each of which arrives once.

        The script also looks for items that any process of this stage has lost.
        """
        with self._claims_lock:
            has_claims = bool(self._open_claims)
            oldest_claim = min(self._open_claims, default=next(self._claim_numbers))
        body, accepts_work = encoding.encode(report), int(report.accepts_work)
        version, commands, has_queued, has_older, *other_domains = self._run(
            "heartbeat", body, REPORT_TTL_MS, oldest_claim, accepts_work, self._next_stage
        )
        return HeartbeatReply(
            version.decode() if version else None,
            [msgspec.msgpack.decode(command, type=LoadCommand) for command in commands],
            has_claims or bool(has_queued),
            OtherDomains(*other_domains),
            bool(has_older),
        )

    def peer_reports(self) -> list[ProcessReport]:
        """Return the reports of this stage's live processes, including this one."""
        with self.connections.guard():
            result = self._raw.run_script("pool_snapshot", self.pool, *Stage)
        return [each for each in encoding.decode_pool_snapshot(result).reports if each.stage is self.stage]

    def drain(self) -> DrainStatus:
        """Stop accepting tensors through shared memory, and return the work that this process must finish."""
        has_queued, incoming = self._run("drain", self._previous_stage)
        return DrainStatus(bool(has_queued), {item.decode() for item in incoming})

    def deregister(self) -> None:
        """Remove this process from Redis. Items that it still has a claim on are reported lost."""
        self._run("deregister", f"the {self.stage} process was stopped", Blame.NONE, "", Blame.NONE)

    def notify(self) -> None:
        """Wake the thread of this process that is waiting on `wakeup_queue`."""
        self._run("notify")

    def wait_for_wakeup(self, seconds: float = connection.BLOCKING_READ_SECONDS) -> bool:
        """Block until this process is notified or the time is up, and return whether it was notified."""
        with self.connections.guard():
            return self._raw.execute("BRPOP", self.wakeup_queue, seconds, blocks_for=seconds) is not None

    def read_registry(self) -> PublishedRegistry | None:
        with self.connections.guard():
            return encoding.decode_registry(
                self._raw.execute("HMGET", connection.REGISTRY, "version", "models")
            )

    def read_revision(self, id: str) -> Revision:
        body = self._read_published(connection.REVISION.format(id=id), f"revision {id}")
        return msgspec.json.decode(body, type=Revision)

    def read_files(self, source: str) -> dict[str, bytes]:
        """Return the files of a resolved `configmap://` source, by name."""
        body = self._read_published(connection.FILES.format(source=source), source)
        return msgspec.msgpack.decode(body, type=dict[str, bytes])

    def finished_items(self, items: list[str]) -> set[str]:
        """Return those of the items that Redis no longer has: they were answered, cancelled or expired."""
        with self.connections.guard():
            return {item.decode() for item in self._raw.run_script("finished_items", *items)}

    def _read_published(self, key: str, description: str) -> Any:
        """Read a key that is published with the registry. Its absence is final only if a registry exists."""
        with self.connections.guard():
            body, has_registry = self._raw.run_script("read_published", key)
        if body is None and not has_registry:
            raise BrokerUnavailable("Redis has lost the registry, and it has not been put back yet")
        if body is None:
            raise LoadError(f"{description} is no longer in the registry")
        return body

    def _run(self, script: str, *arguments: Any) -> Any:
        """Run a script whose first four arguments identify this process."""
        with self.connections.guard():
            return self._raw.run_script(
                script, self.pool, self.stage, self.shm_domain, self.process, *arguments
            )
