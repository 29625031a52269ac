"""What a gateway asks of `submit.lua` for each request, and what it gets back."""

import math
from collections.abc import Container, Sequence
from enum import IntEnum
from itertools import accumulate
from typing import Any, NamedTuple

from msgspec import Struct

from batchyard.broker import encoding
from batchyard.messages import Payload, Priority, Queue, Quota, count_items, tenant_of

EXPIRY_GRACE_MS = 1000
"""How long an item's key outlives its deadline, so that its gateway can still ask which stage it was in."""


class Submission(NamedTuple):
    """The items of one request, which Redis admits all together or not at all."""

    registry_version: str
    """The version of the registry in which the gateway looked up the pool and the revision."""
    pool: str
    queue: Queue
    timeout: float
    """The seconds that are left until the request's deadline."""
    items: dict[str, Payload]
    """The payloads of the single items and of the blocks, by id. The ids name the request's tenant."""
    priority: Priority = Priority.NORMAL
    max_queued: int | None = None
    """The model's limit on queued items, in all stages and from all gateways."""
    max_batch: int = 1
    model: str = ""
    """The model's name, under which a tenant's rate is counted whatever the revision."""
    quota: Quota = Quota()
    goes_first: bool = False
    """Whether the request starts at the front of the queue, and not at its flow's next turn."""
    is_replay: bool = False
    """Whether Redis has accepted this request before. No limit applies again."""
    virtual_time: float | None = None
    """The time in an earlier receipt from this revision, which replayed items keep."""
    positions: Sequence[int] | None = None
    """The position of each entry's first item in the request's inputs. By default, `items` has them all."""
    may_store: bool = True
    """Whether a large input may be stored in pieces, which a stage of release 0.1.0 cannot read."""


class SubmitResult(IntEnum):
    """What became of a submission. `limits.lua` has the same numbers."""

    ACCEPTED = 0
    STALE_REGISTRY = 1
    """The registry has changed since the gateway read it, or Redis has lost it."""
    QUEUE_FULL = 2
    MEMORY_FULL = 3
    """The model has used its share of Redis's memory."""
    OVER_QUEUE_QUOTA = 4
    OVER_RATE_QUOTA = 5


class Receipt(NamedTuple):
    result: SubmitResult
    virtual_time: float | None = None
    """The virtual time of an accepted request's first input, which orders it in the queues."""
    retry_after: float = 0
    """After `OVER_RATE_QUOTA`, the seconds until the tenant may send again."""


class SubmissionHeader(Struct, omit_defaults=True):
    """What the script knows of a request besides its entries. It is never stored, so it may change."""

    version: str
    pool: str
    queue: str
    priority: int
    timeout: int
    entries: int
    tenant: str
    weight: float
    max_batch: int
    max_queued: int | None = None
    quota_queued: int | None = None
    rate: float | None = None
    model: str | None = None
    goes_first: bool = False
    is_replay: bool = False
    virtual_time: float | None = None


def script_arguments(submissions: Sequence[Submission], written: Container[str] = ()) -> list[object]:
    """Return the arguments of `submit.lua`. Each submission must have at least one item.

    Redis has the bodies of the `written` items already.
    """
    arguments: list[object] = [EXPIRY_GRACE_MS]
    for each in submissions:
        arguments.append(encoding.encode(_header(each)))
        positions = each.positions or accumulate(map(count_items, each.items), initial=0)
        for (item, payload), position in zip(each.items.items(), positions, strict=False):
            arguments += [item, position, b"" if item in written else encoding.encode(payload)]
    return arguments


def decode_receipts(results: list[Any]) -> list[Receipt]:
    return [
        Receipt(SubmitResult(result), retry_after=detail / 1000)
        if result
        else Receipt(SubmitResult.ACCEPTED, float(detail))
        for result, detail in results
    ]


def _header(submission: Submission) -> SubmissionHeader:
    quota = submission.quota
    return SubmissionHeader(
        version=submission.registry_version,
        pool=submission.pool,
        queue=encoding.encode_queue(submission.queue),
        priority=submission.priority,
        timeout=math.ceil(submission.timeout * 1000),
        entries=len(submission.items),
        tenant=tenant_of(next(iter(submission.items))),
        weight=quota.weight,
        max_batch=submission.max_batch,
        max_queued=submission.max_queued,
        quota_queued=quota.max_queued,
        rate=quota.inputs_per_second,
        model=submission.model if quota.inputs_per_second else None,
        goes_first=submission.goes_first,
        is_replay=submission.is_replay,
        virtual_time=submission.virtual_time,
    )
