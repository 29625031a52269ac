"""One request, from its admission to its last answer: which attempt at each item counts, and what it gave."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from batchyard.broker.gateway_client import Submission
from batchyard.errors import BatchyardError, ItemLost
from batchyard.gateway.dispatch.chunks import ChunkBuffer, ReorderBuffer
from batchyard.gateway.requests import Deadline
from batchyard.gateway.telemetry.request import RequestTelemetry
from batchyard.messages import (
    ANY_DOMAIN,
    QUARANTINE,
    Blame,
    Failure,
    Payload,
    Priority,
    Queue,
    Reply,
    ServedModel,
    read_chunk_id,
)
from batchyard.policy.admission import AdmissionController
from batchyard.policy.poison import AttemptHistory

ItemInput = msgspec.Raw | bytes
"""One item: a JSON value, still as text, or media."""

TRACED_ITEMS = 16
"""Of a list. Each makes six spans."""


@dataclass(frozen=True)
class InferenceRequest:
    inputs: list[ItemInput]
    is_list: bool
    parameters: dict[str, Any]
    is_packed: bool = False
    """Each input is a list of `WireTensor`s, and so is each answer."""


class InflightRequest:
    """Each item is due, out or answered. Every attempt has an id of its own, and only the last one counts."""

    def __init__(
        self,
        call: InferenceRequest,
        priority: Priority,
        deadline: Deadline,
        flow: AdmissionController,
        replay: bool,
        spool: ChunkBuffer,
        trail: RequestTelemetry,
    ) -> None:
        self.call, self.deadline, self.spool, self.trail = call, deadline, spool, trail
        self._priority, self._flow, self._replay = priority, flow, replay
        now = time.monotonic()
        self._came = now - flow.head_start(deadline.left(), now)
        self.due = list(range(len(call.inputs)))
        self.out: dict[str, int] = {}
        """The positions of the items that Redis has, or is being sent, by their ids."""
        self.unexplained: dict[str, int] = {}
        """Likewise, the attempts that were lost with no blame. A supervisor may bring that later."""
        self.answers: dict[int, Reply] = {}
        self.model: ServedModel | None = None
        self._version, self._most = "", 0
        self.is_admitted = False
        """By Redis, under a registry that was current."""
        self.is_stale = False
        self.error: BatchyardError | None = None
        self.failed: tuple[int, Failure] | None = None
        self._histories: dict[int, AttemptHistory] = defaultdict(AttemptHistory)
        self._reels: dict[str, ReorderBuffer] = {}
        """Of the attempts that have turned out to be streams."""
        self._news = asyncio.Event()
        flow.enter(len(call.inputs), priority)

    @property
    def is_answered(self) -> bool:
        return len(self.answers) == len(self.call.inputs)

    @property
    def replies(self) -> list[Reply]:
        """In the order of the inputs, once all are answered."""
        return [self.answers[position] for position in range(len(self.call.inputs))]

    def wake(self, *_: object) -> None:
        self._news.set()

    async def news(self) -> None:
        """Waits until all is answered, something has failed or is due again, or `wake` is called."""
        await self._news.wait()
        self._news.clear()

    def address(self, model: ServedModel, version: str, most: int) -> None:
        self.model, self._version, self._most, self.is_stale = model, version, most, False

    def submission(self, new_id: Callable[[], str]) -> Submission:
        """Takes the items that are due."""
        model, inputs = self.model, self.call.inputs
        assert model and model.revision
        parameters = msgspec.json.encode(model.parameters | self.call.parameters)
        items = {}
        for position in self.due:
            self.out[item := new_id()] = position
            items[item] = payload = Payload(parameters, timeout=model.timeout, packed=self.call.is_packed)
            payload.request = self.trail.id
            payload.trace = self.trail.traceparent if position < TRACED_ITEMS else None
            if isinstance(each := inputs[position], bytes):
                payload.media = each
            else:
                payload.json = bytes(each)
            if history := self._histories.get(position):
                payload.alone, payload.inline = history.is_quarantined, history.avoids_shm
        self.due = []
        kind = "media" if isinstance(inputs[0], bytes) else "json"
        is_suspect = bool(self._histories) and any(payload.alone for payload in items.values())
        queue = Queue(ANY_DOMAIN, model.revision.id, QUARANTINE if is_suspect else kind)
        age, most = time.monotonic() - self._came, None if self.is_admitted else self._most
        return Submission(
            self._version, model.pool, queue, self.deadline.left(), items, self._priority, age, most
        )

    def take_back(self, item: str) -> None:
        """Redis did not admit it."""
        self.due.append(self.out.pop(item))
        self.wake()

    def refuse(self, error: BatchyardError | None = None) -> None:
        """By default, because the model's queue is full."""
        self.error = error or self._flow.queue_full_error(len(self.call.inputs), self._most)
        self.wake()

    def take(self, reply: Reply) -> None:
        if reply.item in self.unexplained:
            return self._explain(reply)
        if reply.item not in self.out or reply.chunks is not None or reply.item in self._reels:
            return self._wind(reply)
        return self._conclude(reply)

    def awaited(self, item: str) -> str:
        """What Redis must have for an attempt to go on: the item, or the chunk that others have passed."""
        return self._reels[item].awaited if item in self._reels else item

    def _wind(self, reply: Reply) -> None:
        item, number = read_chunk_id(reply.item)
        if item not in self._reels:
            self._reels[item] = ReorderBuffer(item, self.spool)
        if ending := self._reels[item].take(number, reply):
            del self._reels[item]
            self._conclude(ending)

    def _conclude(self, reply: Reply) -> None:
        position, failure = self.out.pop(reply.item), reply.failure
        if reply.timings and not self.failed and not self.spool.has_begun:
            self.trail.timings = reply.timings
        if failure is None:
            self.answers[position] = reply
            self._flow.record_answer(sum(each.wait for each in reply.timings) / 1000, time.monotonic())
            self._flow.leave(1, self._priority)
            if not self.is_answered:
                return None
        elif failure.code == ItemLost.code and self.spool.has_begun:
            failure = Failure.of(ItemLost(f"the stream was cut, and is not begun again: {failure.message}"))
        elif failure.code == ItemLost.code and self._replay:
            failure = self._histories[position].record(failure.message, reply.blame)
            if failure is None:
                self.due.append(position)
                self.trail.replays += 1
            if reply.blame is Blame.NONE:
                self.unexplained[reply.item] = position
        if failure and not self.failed:
            self.failed = position, failure
        return self.wake()

    def _explain(self, reply: Reply) -> None:
        if reply.failure and reply.blame is not Blame.NONE:
            position = self.unexplained.pop(reply.item)
            failure = self._histories[position].record(reply.failure.message, reply.blame)
            if failure and not self.failed and position not in self.answers:
                self.failed = position, failure
                self.wake()

    def start_over(self) -> None:
        """Call when nothing is out. A list is never answered partly by one revision and partly by another."""
        self._flow.enter(len(self.answers), self._priority)
        self.due, self.answers, self.failed = list(range(len(self.call.inputs))), {}, None
        self._histories.clear()
        self._reels.clear()
        self.spool.clear()

    def note_miss(self) -> None:
        self._flow.record_miss(self.deadline.seconds, time.monotonic())

    def close(self) -> None:
        self._flow.leave(len(self.call.inputs) - len(self.answers), self._priority)
