"""Items out and replies back, in groups: whatever has gathered while the last group travelled."""

import asyncio
import logging
from collections import Counter

from batchyard.broker.gateway_client import GatewayClient, Submission, SubmitResult
from batchyard.errors import BrokerFull, BrokerUnavailable, ItemLost, Overloaded, describe
from batchyard.gateway.dispatch.inflight import InflightRequest
from batchyard.messages import Failure, Reply, read_chunk_id
from batchyard.telemetry.logs import SuppressAndLogOnce

log = logging.getLogger(__name__)

RETRY_SECONDS = 0.2
GROUP_BYTES = 8 * 2**20
GROUP_ITEMS = 2000
"""No script holds Redis up for long, and none takes it far past its memory limit."""
AUDIT_SECONDS = 1
AUDITED_A_SECOND = 20_000

Group = list[tuple[InflightRequest, Submission]]


class Dispatcher:
    def __init__(self, intake: GatewayClient) -> None:
        self.intake = intake
        self._outbox: dict[InflightRequest, None] = {}
        self._unwanted: list[str] = []
        self._has_post = asyncio.Event()
        self._awaited: dict[str, InflightRequest] = {}
        self._unexplained: dict[str, InflightRequest] = {}
        self._travelling: set[str] = set()
        """Those that Redis may not have yet."""

    async def run(self) -> None:
        await asyncio.gather(self._keep_sending(), self._keep_receiving(), self._keep_auditing())

    def send(self, pending: InflightRequest) -> None:
        """Sends its items that are due, when Redis can be reached."""
        self._outbox[pending] = None
        self._has_post.set()

    def withdraw(self, pending: InflightRequest) -> None:
        """Takes its items out of every stage, and awaits them no longer."""
        self._outbox.pop(pending, None)
        while pending.unexplained:
            del self._unexplained[pending.unexplained.popitem()[0]]
        if pending.out:
            self._unwanted += pending.out
            self._has_post.set()
            while pending.out:
                del self._awaited[pending.out.popitem()[0]]

    async def _keep_sending(self) -> None:
        trouble = SuppressAndLogOnce("sending items")
        while True:
            await self._has_post.wait()
            with trouble:
                if trouble.error:  # an item whose sending fails counts as lost, so none tests the line
                    await asyncio.sleep(RETRY_SECONDS)
                    await self.intake.registry_version()
                while items := self._unwanted[:GROUP_ITEMS]:
                    await self.intake.cancel(items)
                    del self._unwanted[: len(items)]
                await self._submit(self._gather())
            if not self._outbox and not self._unwanted:
                self._has_post.clear()

    def _gather(self) -> Group:
        group, items, nbytes = Group(), 0, 0
        for pending in self._outbox:
            if items >= GROUP_ITEMS or nbytes >= GROUP_BYTES:
                break
            items += len(pending.due)
            nbytes += sum(len(pending.call.inputs[position]) for position in pending.due)
            group.append((pending, pending.submission(self.intake.new_item_id)))
        for pending, submission in group:
            del self._outbox[pending]
            self._awaited |= dict.fromkeys(submission.items, pending)
        return [(pending, submission) for pending, submission in group if submission.items]

    async def _submit(self, group: Group) -> None:
        if not group:
            return
        self._travelling = {item for _, submission in group for item in submission.items}
        try:
            entrances = await self.intake.submit([submission for _, submission in group])
        except BrokerFull as error:
            for pending, submission in group:
                self._take_back(pending, submission)
                if not pending.is_admitted:
                    pending.refuse(Overloaded(str(error)))
            raise
        except Exception as error:
            self._unwanted += self._travelling
            failure = Failure.of(ItemLost(describe(error)))
            self._deliver([Reply(item, failure=failure) for item in sorted(self._travelling)])
            raise
        finally:
            self._travelling = set()
        for (pending, submission), entrance in zip(group, entrances, strict=True):
            if entrance is SubmitResult.ADMITTED:
                pending.is_admitted = True
                continue
            self._take_back(pending, submission)
            pending.is_stale = entrance is SubmitResult.STALE_REGISTRY
            if entrance is SubmitResult.QUEUE_FULL:
                pending.refuse()

    def _take_back(self, pending: InflightRequest, submission: Submission) -> None:
        for item in submission.items:
            if self._awaited.pop(item, None):
                pending.take_back(item)

    async def _keep_receiving(self) -> None:
        trouble = SuppressAndLogOnce("reading replies")
        while True:
            with trouble:
                self._deliver(await self.intake.pop_replies())
            if trouble.error:
                await asyncio.sleep(RETRY_SECONDS)

    def _deliver(self, replies: list[Reply]) -> None:
        losses = Counter[str]()
        for reply in replies:
            item, chunk = read_chunk_id(reply.item)
            if pending := self._awaited.get(item):
                pending.take(reply)
                if item in pending.out:  # a stream, with more to come
                    continue
                del self._awaited[item]
                if chunk is not None:  # if that chunk failed, infer is still making more
                    self._unwanted.append(item)
                    self._has_post.set()
                if reply.failure and reply.failure.code == ItemLost.code:
                    losses[reply.failure.message] += 1
            elif pending := self._unexplained.pop(reply.item, None):
                pending.take(reply)
            if pending and item in pending.unexplained:
                self._unexplained[item] = pending
        for why, count in losses.items():
            log.warning("lost %d of the items under way: %s", count, why)

    async def _keep_auditing(self) -> None:
        """No one else can notice that Redis has forgotten an item, or that its reply never arrived."""
        while True:
            await asyncio.sleep(AUDIT_SECONDS)
            items = [item for item in self._awaited if item not in self._travelling]
            try:
                for start in range(0, len(items), GROUP_ITEMS):
                    some = (each for each in items[start : start + GROUP_ITEMS] if each in self._awaited)
                    if part := [self._awaited[each].awaited(each) for each in some]:
                        await self.intake.audit(part)
                        await asyncio.sleep(len(part) / AUDITED_A_SECOND)
            except BrokerUnavailable:  # the other loops log it
                continue
