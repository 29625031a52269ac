"""Carries the items of all in-flight requests to Redis, and their replies back."""

from __future__ import annotations

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Set
from typing import TYPE_CHECKING

from batchyard.broker.gateway_client import GatewayClient
from batchyard.broker.large_bodies import LARGE_BODY_BYTES
from batchyard.broker.submission import Submission, SubmitResult
from batchyard.errors import BrokerFull, BrokerUnavailable, ItemLost, Overloaded, describe
from batchyard.gateway.budget import MemoryReservation
from batchyard.gateway.dispatch.fetcher import AnswerFetcher
from batchyard.messages import Failure, FatalCall, Reply, count_items, read_chunk_id
from batchyard.telemetry.logs import SuppressAndLogOnce

if TYPE_CHECKING:
    from batchyard.gateway.dispatch.inflight import InflightRequest

    Submissions = list[tuple[InflightRequest, Submission]]

log = logging.getLogger(__name__)

RETRY_SECONDS = 0.2
SUBMIT_ITEMS, SUBMIT_BYTES = 2000, 8 * 2**20
"""A submit is full at either size, so that no script blocks Redis for long or overshoots its memory."""
AUDIT_SECONDS = 1
AUDITED_ITEMS_PER_SECOND = 20_000


class Dispatcher:
    """Submits many requests' items at once, and hands each reply to the request that waits for it.

    It runs four tasks on the event loop. One sends whatever has gathered during the last round trip, so a
    lone request waits for nothing, and many requests share one trip. One sends the large requests, singly,
    so that no small one waits for them. One reads this gateway's reply list. One audits the attempts, to find
    those that Redis has forgotten.

    While Redis is up, every attempt that was sent ends in a reply: an answer, a failure, or `item_lost`.
    """

    def __init__(self, broker: GatewayClient, on_fatal_call: Callable[[FatalCall], None]) -> None:
        self._broker, self._on_fatal_call = broker, on_fatal_call
        self._fetcher = AnswerFetcher(broker.answers, self._reservation_of, self._receive)
        self._to_send: dict[InflightRequest, None] = {}
        """The requests with unsent items, as an ordered set."""
        self._large_to_send: dict[InflightRequest, None] = {}
        """The same for the requests with many bytes."""
        self._to_cancel: list[str] = []
        self._has_work, self._has_large_work = asyncio.Event(), asyncio.Event()
        self._awaiting_reply: dict[str, InflightRequest] = {}
        """The request that each attempt belongs to, by attempt id."""
        self._awaiting_blame: dict[str, InflightRequest] = {}
        self._submitting: set[str] = set()
        """The attempts that are on their way to Redis, which the audit must not take for lost."""
        self._server_id = ""
        """The `server_id` of the server that the other awaited attempts were sent to."""

    async def run(self) -> None:
        try:
            await asyncio.gather(
                self._send_loop(), self._send_large_loop(), self._receive_loop(), self._audit_loop()
            )
        finally:
            self._fetcher.stop()

    def send(self, request: InflightRequest) -> None:
        """Send the request's unsent items, as soon as Redis can be reached."""
        if request.items.unsent_size()[1] > LARGE_BODY_BYTES:
            self._large_to_send[request] = None
            self._has_large_work.set()
        else:
            self._to_send[request] = None
            self._has_work.set()

    def withdraw(self, request: InflightRequest) -> None:
        """Cancel the request's items in every stage, and ignore any further replies to them."""
        self._to_send.pop(request, None)
        self._large_to_send.pop(request, None)
        while request.items.awaiting_blame:
            del self._awaiting_blame[request.items.awaiting_blame.popitem()[0]]
        if request.items.sent:
            self._to_cancel += request.items.sent
            self._has_work.set()
            while request.items.sent:
                del self._awaiting_reply[request.items.sent.popitem()[0]]

    async def _send_loop(self) -> None:
        guard = SuppressAndLogOnce("sending items")
        while True:
            await self._has_work.wait()
            with guard:
                if guard.error:
                    await self._test_connection()
                while attempts := self._to_cancel[:SUBMIT_ITEMS]:
                    await self._broker.cancel(attempts)
                    del self._to_cancel[: len(attempts)]
                await self._submit(self._take_submissions())
            if not self._to_send and not self._to_cancel:
                self._has_work.clear()

    async def _send_large_loop(self) -> None:
        guard = SuppressAndLogOnce("sending large items")
        while True:
            await self._has_large_work.wait()
            with guard:
                if guard.error:
                    await self._test_connection()
                if self._large_to_send:
                    await self._submit_large(next(iter(self._large_to_send)))
            if not self._large_to_send:
                self._has_large_work.clear()

    async def _test_connection(self) -> None:
        """Pause, and then try a read. An item would count as lost if sending it failed."""
        await asyncio.sleep(RETRY_SECONDS)
        await self._broker.registry_version()

    async def _submit_large(self, request: InflightRequest) -> None:
        group = self._start_attempts([request])
        await self._submit(group)
        # If the request was withdrawn meanwhile, its cancellation may have reached Redis before its items.
        for _, submission in group:
            self._to_cancel += submission.items.keys() - request.items.sent.keys()
        self._has_work.set()

    def _take_submissions(self) -> Submissions:
        requests = []
        group_items = group_bytes = 0
        for request in self._to_send:
            if group_items >= SUBMIT_ITEMS or group_bytes >= SUBMIT_BYTES:
                break
            items, nbytes = request.items.unsent_size()
            group_items, group_bytes = group_items + items, group_bytes + nbytes
            requests.append(request)
        return self._start_attempts(requests)

    def _start_attempts(self, requests: list[InflightRequest]) -> Submissions:
        group = [(request, request.take_submission(self._broker.new_item_id)) for request in requests]
        for request, submission in group:
            self._to_send.pop(request, None)
            self._large_to_send.pop(request, None)
            self._awaiting_reply |= dict.fromkeys(submission.items, request)
        return [(request, submission) for request, submission in group if submission.items]

    async def _submit(self, group: Submissions) -> None:
        if not group:
            return
        attempts = {attempt for _, submission in group for attempt in submission.items}
        self._submitting |= attempts
        try:
            receipts = await self._broker.submit([submission for _, submission in group])
        except BrokerFull as error:
            for request, submission in group:
                self._return_items(request, submission)
                request.on_broker_full(Overloaded(str(error)))
            raise
        except Exception as error:
            # Redis may or may not have the items. They are cancelled in case it does, and reported lost.
            self._abandon(attempts, describe(error))
            raise
        finally:
            self._abandon_if_server_changed()
            self._submitting -= attempts
        for (request, submission), receipt in zip(group, receipts, strict=True):
            if receipt.result is SubmitResult.ACCEPTED:
                request.on_accepted(submission, receipt)
                continue
            self._return_items(request, submission)
            if receipt.result is SubmitResult.STALE_REGISTRY:
                request.on_stale_registry()
            else:
                request.on_refused(receipt)

    def _abandon_if_server_changed(self) -> None:
        """Give up the attempts that were sent to an earlier server, before any reply of a new one is used.

        A promoted replica may hold them as they were a moment before, and run a step again under the same
        id. The chunks of two runs of a stream, or the tensors of two runs of a stage, could then be mixed.
        """
        before, self._server_id = self._server_id, self._broker.connections.server_id
        if before not in ("", self._server_id):
            self._abandon(self._awaiting_reply.keys() - self._submitting, "Redis was restarted or replaced")

    def _abandon(self, attempts: Set[str], why: str) -> None:
        """Cancel the attempts, and tell their requests that they are lost."""
        self._to_cancel += attempts
        self._has_work.set()
        failure = Failure.of(ItemLost(why))
        self._deliver([Reply(attempt, failure=failure) for attempt in sorted(attempts)])

    def _return_items(self, request: InflightRequest, submission: Submission) -> None:
        for attempt in submission.items:
            if self._awaiting_reply.pop(attempt, None):
                request.items.on_returned(attempt)

    async def _receive_loop(self) -> None:
        guard = SuppressAndLogOnce("reading replies")
        while True:
            with guard:
                self._receive(self._fetcher.take_stored(await self._broker.pop_replies()))
            if guard.error:
                await asyncio.sleep(RETRY_SECONDS)

    def _reservation_of(self, item: str) -> MemoryReservation | None:
        request = self._awaiting_reply.get(read_chunk_id(item)[0])
        return request.reservation if request else None

    def _receive(self, replies: list[Reply]) -> None:
        self._abandon_if_server_changed()
        self._deliver(replies)

    def _deliver(self, replies: list[Reply]) -> None:
        losses = Counter[str]()
        for reply in replies:
            attempt, chunk = read_chunk_id(reply.item)
            if request := self._awaiting_reply.get(attempt):
                request.items.on_reply(reply)
                if attempt in request.items.sent:  # The attempt is a stream, and more chunks will come.
                    continue
                del self._awaiting_reply[attempt]
                if chunk is not None:  # If this chunk failed, infer is still making more.
                    self._to_cancel.append(attempt)
                    self._has_work.set()
                if reply.failure and reply.failure.code == ItemLost.code:
                    losses[reply.failure.message] += count_items(attempt)
            elif request := self._awaiting_blame.pop(reply.item, None):
                request.items.on_reply(reply)
            elif reply.fatal_call:
                self._on_fatal_call(reply.fatal_call)
            if request and attempt in request.items.awaiting_blame:
                self._awaiting_blame[attempt] = request
        for reason, count in losses.items():
            log.warning("lost %d of the items under way: %s", count, reason)

    async def _audit_loop(self) -> None:
        """Have Redis reply `item_lost` for each awaited attempt that it does not hold.

        Only the gateway can notice that Redis has forgotten an item, or that a reply never arrived.
        """
        while True:
            await asyncio.sleep(AUDIT_SECONDS)
            self._abandon_if_server_changed()
            awaiting = self._awaiting_reply
            attempts = [attempt for attempt in awaiting if attempt not in self._submitting]
            try:
                for start in range(0, len(attempts), SUBMIT_ITEMS):
                    part = attempts[start : start + SUBMIT_ITEMS]
                    if ids := [awaiting[each].items.audited_id(each) for each in part if each in awaiting]:
                        await self._broker.audit(ids)
                        await asyncio.sleep(len(ids) / AUDITED_ITEMS_PER_SECOND)
            except BrokerUnavailable:  # The other loops log the outage.
                continue
