"""What a stage process asks of Redis."""

import itertools
import threading
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import redis

from batchyard.broker import wire
from batchyard.broker.links import Link
from batchyard.errors import BrokerUnavailable, LoadError
from batchyard.messages import (
    Blame,
    Elsewhere,
    Order,
    Payload,
    Queue,
    Reply,
    Report,
    Revision,
    Stage,
    Ticket,
    Waiting,
)

ALIVE_MS = 10_000
"""How long a process's last report stands."""
SCRIPT_BYTES = 64 * 2**20
"""Results go in parts, since Redis drops a client whose one command passes 1 GiB."""

_payloads = msgspec.msgpack.Decoder(Payload)


class Snapshot(NamedTuple):
    now: float
    """On our monotonic clock, as the times of `queues` are."""
    queues: list[Waiting]
    ahead: dict[Queue, int]
    """The bytes of tensors in each queue of the following stage that our place feeds."""
    lengths_ahead: dict[Queue, int]
    neighbours: int
    """The processes of the following stage that share our shared-memory folder, and want tensors."""
    version: str | None
    has_orders: bool


class Claimed(NamedTuple):
    item: str
    payload: Payload
    waited_ms: int
    neighbours: int
    """As in a snapshot, but at the moment of the claim."""


class Beat(NamedTuple):
    version: str | None
    """The registry's."""
    orders: list[Order]
    has_work: bool
    """Items wait for this process, or it holds some."""
    elsewhere: Elsewhere


class Debt(NamedTuple):
    """The items that only a process which is stopping can read."""

    are_waiting: bool
    may_come: set[str]
    """Those that the preceding stage holds at this place."""


class Onward(NamedTuple):
    """An item on its way to a queue of the following stage. It keeps its priority and its deadline."""

    ticket: Ticket
    queue: Queue
    payload: Payload


class Work:
    """One process's access to one stage of one pool. Threads may share it."""

    def __init__(
        self, url: str, password: str | None, pool: str, stage: Stage, place: str, process: str
    ) -> None:
        self._redis = wire.connect(redis.Redis, url, password)
        self._link = Link(self._redis)
        self.pool, self.stage, self.place, self.process = pool, stage, place, process
        self._following = stage.following or ""
        self._preceding = next((each for each in Stage if each.following is stage), "")
        self._numbers, self._open, self._lock = itertools.count(1), set[int](), threading.Lock()
        self.bell = wire.BELL.format(process=self.process)
        """The list on which a call arrives when there is news. To a Celery worker, it is its queue."""

    def snapshot(self) -> Snapshot:
        """The queues that this process can read. Until it claims, more work rings its bell."""
        then, version, orders, neighbours, queues, ahead = self._run("snapshot", self._following)
        now = time.monotonic()

        def read(name: bytes, length: int, ticket: bytes, since: bytes) -> Waiting:
            front = _read_ticket(ticket)
            times = (now + (each - then) / 1000 for each in (int(since), front.deadline))
            return Waiting(_read_queue(name), length, front, *times)

        return Snapshot(
            now,
            [read(*each) for each in queues],
            {_read_queue(name): int(nbytes) for name, nbytes, _ in ahead},
            {_read_queue(name): length for name, _, length in ahead},
            neighbours,
            version.decode() if version else None,
            bool(orders),
        )

    @wire.reaching_redis()
    def tickets(self, waiting: Waiting, depth: int) -> list[Ticket]:
        """Those at the front of a queue, in their order of service. Never none, though they may be taken."""
        if min(depth, waiting.length) == 1:
            return [waiting.front]
        key = wire.QUEUE.format(pool=self.pool, stage=self.stage, name=wire.queue_name(waiting.queue))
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

    def claim(self, number: int, queue: Queue, tickets: Sequence[Ticket]) -> list[Claimed]:
        """The items that this process won. Others may have been quicker."""
        asked = (f"{t.item}:{t.size}:{t.nbytes}:{t.priority}:{t.deadline}" for t in tickets)
        won = self._run("claim", self._preceding, self._following, number, wire.queue_name(queue), *asked)
        return [Claimed(item.decode(), _payloads.decode(body), *rest) for item, body, *rest in won]

    def advance(self, outcomes: Sequence[Onward | Reply]) -> list[str]:
        """Lets go of claimed items, and returns those that no caller waits for any more."""
        abandoned, fields, nbytes = [], list[object](), 0
        for number, outcome in enumerate(outcomes, 1):
            if isinstance(outcome, Reply):
                fields += [outcome.item, "", 0, 0, body := wire.encode(outcome)]
            else:
                ticket, queue, body = outcome.ticket, outcome.queue, wire.encode(outcome.payload)
                fields += [ticket.item, wire.queue_name(queue), ticket.size, ticket.nbytes, body]
            nbytes += len(body)
            if nbytes >= SCRIPT_BYTES or number == len(outcomes):
                abandoned += self._run("advance", self._following, *fields)
                fields, nbytes = [], 0
        return [item.decode() for item in abandoned]

    def emit(self, claim: int, items: Sequence[str], chunks: Sequence[Onward]) -> set[str]:
        """Sends on chunks of claimed items, and puts those under `claim`. Returns any no longer held."""
        fields, nbytes = list[object](), 0
        for each in chunks:
            ticket, body = each.ticket, wire.encode(each.payload)
            fields += [ticket.item, wire.queue_name(each.queue), ticket.size, ticket.nbytes, body]
            if (nbytes := nbytes + len(body)) >= SCRIPT_BYTES:
                self._run("emit", self._following, claim, 0, *fields)
                fields, nbytes = [], 0
        gone = self._run("emit", self._following, claim, len(items), *items, *fields)
        return {item.decode() for item in gone}

    def put_back(self, items: Sequence[str]) -> None:
        self._run("put_back", *items)

    def beat(self, report: Report) -> Beat:
        """Says that this process is alive, and looks for lost items. Each order comes once."""
        with self._lock:
            holds, oldest = bool(self._open), min(self._open, default=next(self._numbers))
        version, orders, waits, *elsewhere = self._run(
            "beat", wire.encode(report), ALIVE_MS, oldest, int(report.takes_more), self._following
        )
        return Beat(
            version.decode() if version else None,
            [msgspec.msgpack.decode(order, type=Order) for order in orders],
            holds or bool(waits),
            Elsewhere(*elsewhere),
        )

    @wire.reaching_redis()
    def colleagues(self) -> list[Report]:
        """The reports of this stage's live processes, this one among them."""
        survey = wire.read_survey(self._link.run("survey", self.pool, *Stage))
        return [report for report in survey.reports if report.stage is self.stage]

    def retire(self) -> Debt:
        """From now on, the preceding stage sends nothing that only this process could read."""
        waits, coming = self._run("retire", self._preceding)
        return Debt(bool(waits), {item.decode() for item in coming})

    def leave(self) -> None:
        self._run("leave", f"the {self.stage} process was stopped", Blame.NONE, "", Blame.NONE)

    def ring(self) -> None:
        self._run("ring")

    @wire.reaching_redis()
    def wait(self, seconds: float = wire.BLOCK_SECONDS) -> bool:
        """Blocks until the bell rings, or for so long. Says whether it rang."""
        return self._link.call("BRPOP", self.bell, seconds) is not None

    @wire.reaching_redis()
    def registry(self) -> wire.Registry | None:
        return wire.read_registry(self._redis.hmget(wire.REGISTRY, ["version", "models"]))

    def revision(self, id: str) -> Revision:
        return msgspec.json.decode(self._get(wire.REVISION.format(id=id), f"revision {id}"), type=Revision)

    def files(self, source: str) -> dict[str, bytes]:
        """Those of a pinned `configmap://` source."""
        body = self._get(wire.FILES.format(source=source), source)
        return msgspec.msgpack.decode(body, type=dict[str, bytes])

    @wire.reaching_redis()
    def ended(self, items: list[str]) -> set[str]:
        """Which of these items have been answered, cancelled or outlived by their deadline."""
        with self._redis.pipeline(transaction=False) as pipeline:
            for item in items:
                pipeline.exists(wire.ITEM.format(id=item))
            return {item for item, exists in zip(items, pipeline.execute(), strict=True) if not exists}

    @wire.reaching_redis()
    def _get(self, key: str, what: str) -> Any:
        with self._redis.pipeline(transaction=False) as pipeline:  # a full Redis refuses transactions
            pipeline.get(key)
            pipeline.exists(wire.REGISTRY)
            body, is_published = pipeline.execute()
        if body is None and not is_published:
            raise BrokerUnavailable("Redis has lost the registry, and it has not been put back yet")
        if body is None:
            raise LoadError(f"{what} is no longer in the registry")
        return body

    @wire.reaching_redis()
    def _run(self, script: str, *arguments: Any) -> Any:
        return self._link.run(script, self.pool, self.stage, self.place, self.process, *arguments)


def _read_queue(name: bytes) -> Queue:
    return Queue(*name.decode().split("/", 2))


def _read_ticket(text: bytes) -> Ticket:
    item, size, nbytes, priority, deadline = text.split(b":")
    return Ticket(item.decode(), int(size), int(nbytes), int(priority), int(deadline))
