"""What a stage process asks of Redis."""

import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import redis

from batchyard.broker import wire
from batchyard.errors import LoadError
from batchyard.messages import ANYWHERE, Payload, Queue, Reply, Report, Revision, Stage, Ticket, Waiting

ALIVE_MS = 10_000
"""How long a process counts as alive after its last heartbeat."""

_payloads = msgspec.msgpack.Decoder(Payload)


class Snapshot(NamedTuple):
    queues: list[Waiting]
    neighbour: bool
    """Whether a live process of the following stage shares our shared-memory folder."""


class Claimed(NamedTuple):
    item: str
    payload: Payload
    waited_ms: int


class Onward(NamedTuple):
    """An item on its way to a queue of the following stage."""

    ticket: Ticket
    queue: Queue
    payload: Payload


class Work:
    """One process's access to one stage of one pool. Threads may share it."""

    def __init__(self, url: str, password: str | None, pool: str, stage: Stage, place: str) -> None:
        self._redis = wire.connect(redis.Redis, url, password)
        self._scripts = {
            name: self._redis.register_script(wire.script(name))
            for name in ("snapshot", "claim", "advance", "beat", "survey")
        }
        self._pool, self._stage, self._following, self._place = pool, stage, stage.following or "", place
        self._id = secrets.token_hex(6)
        self.bells = [wire.BELL.format(pool=pool, stage=stage, place=each) for each in (place, ANYWHERE)]
        """The lists on which a call arrives when work waits. To a Celery worker, they are its queues."""

    def snapshot(self, depth: int) -> Snapshot:
        """The `depth` oldest tickets of each queue that this process can read."""
        neighbour, queues = self._run("snapshot", self._following, self._place, depth)
        return Snapshot([_read_queue(*queue) for queue in queues], bool(neighbour))

    def claim(self, queue: Queue, tickets: Sequence[Ticket]) -> list[Claimed]:
        """The items that this process won. Others may have been quicker."""
        won = self._run("claim", wire.queue_name(queue), self._id, *(f"{t.item}:{t.size}" for t in tickets))
        return [Claimed(item.decode(), _payloads.decode(body), waited) for item, body, waited in won]

    def advance(self, outcomes: Sequence[Onward | Reply]) -> list[str]:
        """Lets go of claimed items, and returns those that no caller waits for any more."""
        fields: list[object] = []
        for outcome in outcomes:
            if isinstance(outcome, Reply):
                fields += [outcome.item, "", 0, wire.encode(outcome)]
            else:
                ticket, queue, payload = outcome
                fields += [ticket.item, wire.queue_name(queue), ticket.size, wire.encode(payload)]
        return [item.decode() for item in self._run("advance", self._following, self._id, *fields)]

    def beat(self, report: Report) -> str | None:
        """Says that this process is alive, and returns the registry's version."""
        version = self._run("beat", self._place, self._id, wire.encode(report), ALIVE_MS)
        return version.decode() if version else None

    @wire.reaching_redis()
    def colleagues(self) -> list[Report]:
        """The reports of this stage's live processes, this one among them."""
        survey = wire.read_survey(self._scripts["survey"](args=[self._pool, *Stage]))
        return [report for report in survey.reports if report.stage is self._stage]

    def leave(self) -> None:
        self._run("beat", self._place, self._id, "", 0)

    @wire.reaching_redis()
    def wait(self) -> None:
        """Blocks until a bell rings, or for a second."""
        self._redis.brpop(self.bells, wire.BLOCK_SECONDS)

    @wire.reaching_redis()
    def registry(self) -> wire.Registry | None:
        return wire.read_registry(self._redis.hmget(wire.REGISTRY, ["version", "models"]))

    @wire.reaching_redis()
    def revision(self, id: str) -> Revision:
        body: Any = self._redis.get(wire.REVISION.format(id=id))
        if body is None:
            raise LoadError(f"revision {id} is no longer in the registry")
        return msgspec.json.decode(body, type=Revision)

    @wire.reaching_redis()
    def ended(self, items: list[str]) -> set[str]:
        """Which of these items have been answered, cancelled or outlived by their deadline."""
        with self._redis.pipeline(transaction=False) as pipeline:
            for item in items:
                pipeline.exists(wire.ITEM.format(id=item))
            return {item for item, exists in zip(items, pipeline.execute(), strict=True) if not exists}

    @wire.reaching_redis()
    def _run(self, script: str, *arguments: Any) -> Any:
        return self._scripts[script](args=[self._pool, self._stage, *arguments])


def _read_queue(name: bytes, oldest: bytes, tickets: bytes) -> Waiting:
    pairs = (ticket.split(":") for ticket in tickets.decode().split())
    return Waiting(
        Queue(*name.decode().split("/", 2)), float(oldest), [Ticket(item, int(size)) for item, size in pairs]
    )
