"""The path of a request. Every route that runs a model comes through `Pipeline.run`."""

import asyncio
import contextlib
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

from batchyard.errors import BatchyardError, BrokerUnavailable, CallerLeft, LoadError, UnknownModel
from batchyard.gateway.dispatch.chunks import ChunkBuffer
from batchyard.gateway.dispatch.dispatcher import Dispatcher
from batchyard.gateway.dispatch.inflight import InferenceRequest, InflightRequest
from batchyard.gateway.models.registry_cache import RegistryCache
from batchyard.gateway.models.resolver import ModelResolver, wait_for_revision
from batchyard.gateway.requests import Deadline, RequestOptions
from batchyard.gateway.telemetry.request import RequestTelemetry
from batchyard.messages import Failure, Reply, ServedModel
from batchyard.policy.admission import AdmissionController
from batchyard.registry.naming import RegistrySnapshot
from batchyard.settings import Settings

MAX_QUEUED = 10_000
RETRY_SECONDS = 0.2
LOCATE_SECONDS = 0.5


class Caller(NamedTuple):
    terms: RequestOptions
    hang_up: asyncio.Future[Any]
    """It is done when the caller has left."""
    spool: ChunkBuffer
    """Where the chunks of a stream go."""
    trail: RequestTelemetry


@dataclass(frozen=True)
class InferenceResult:
    replies: list[Reply]
    """One for each input."""
    model: ServedModel

    @property
    def truncated(self) -> list[int]:
        """The positions of the inputs that were cut short."""
        return [position for position, reply in enumerate(self.replies) if reply.truncated]

    @property
    def tokens(self) -> int:
        return sum(reply.tokens for reply in self.replies)


class Pipeline:
    def __init__(
        self, settings: Settings, mirror: RegistryCache, directory: ModelResolver, exchange: Dispatcher
    ) -> None:
        self._settings, self._directory, self._exchange = settings, directory, exchange
        self._mirror = mirror
        self._flows: dict[str, AdmissionController] = defaultdict(AdmissionController)
        self._open: set[InflightRequest] = set()
        self._mirror.on_change = self._follow

    async def expect(self, name: str, terms: RequestOptions) -> ServedModel:
        """Call before the body is read: it refuses a request that would be refused whatever its body."""
        model, _ = await self._directory.find(name, terms)
        self._check(model, 1, terms)
        return model

    async def run(self, name: str, call: InferenceRequest, caller: Caller) -> InferenceResult:
        """Admits a request, and sends its items until all are answered, one fails or its time is up."""
        model, _ = await self._directory.find(name, caller.terms)
        pending = self._admit(model, call, caller)
        try:
            async with asyncio.timeout(pending.deadline.seconds):
                while not pending.is_answered:
                    await self._step(name, pending, caller.terms)
                    if caller.hang_up.done():
                        raise CallerLeft("the caller hung up")
        except TimeoutError:
            raise await self._missed(pending) from None
        finally:
            self._release(pending, caller)
        return InferenceResult(pending.replies, pending.model or model)

    def _admit(self, model: ServedModel, call: InferenceRequest, caller: Caller) -> InflightRequest:
        terms, hang_up, spool, trail = caller
        self._check(model, len(call.inputs), terms)
        flow, deadline = self._flows[model.name], Deadline(min(model.timeout, terms.timeout))
        pending = InflightRequest(call, terms.priority, deadline, flow, self._settings.replay, spool, trail)
        hang_up.add_done_callback(pending.wake)
        self._open.add(pending)
        return pending

    def _release(self, pending: InflightRequest, caller: Caller) -> None:
        """What is left of it is withdrawn from every stage."""
        caller.hang_up.remove_done_callback(pending.wake)
        self._exchange.withdraw(pending)
        self._open.remove(pending)
        pending.close()

    async def _step(self, name: str, pending: InflightRequest, terms: RequestOptions) -> None:
        """Sends what is due, at first every item and later those that were lost, and waits for news."""
        model, version = await self._find(name, pending, terms)
        if pending.error:
            raise pending.error
        if pending.failed:
            return await self._fail(pending, *pending.failed)
        if pending.due:
            if pending.model and pending.model.revision != model.revision:
                self._start_over(pending)
            if model.revision is None:
                return await wait_for_revision(model, pending.deadline)
            pending.address(model, version, self._most(model))
            self._exchange.send(pending)
        return await pending.news()

    async def _find(
        self, name: str, pending: InflightRequest, terms: RequestOptions
    ) -> tuple[ServedModel, str]:
        """Once admitted, a request stays with its model, whatever becomes of its alias or its key."""
        if pending.is_stale:
            try:
                await self._mirror.refresh()
            except BrokerUnavailable:
                await asyncio.sleep(RETRY_SECONDS)
        if not (pending.is_admitted and pending.model):
            return await self._directory.find(name, terms)
        catalog, name = self._mirror.catalog, pending.model.name
        assert catalog
        if name not in catalog or catalog.find(name).name != name:
            raise UnknownModel(f"the model {name!r} was removed before it answered")
        return catalog.find(name), catalog.version

    def _check(self, model: ServedModel, count: int, terms: RequestOptions) -> None:
        seconds = min(model.timeout, terms.timeout)
        self._flows[model.name].check(count, self._most(model), terms.priority, seconds, time.monotonic())

    def _most(self, model: ServedModel) -> int:
        return model.max_queued or max(MAX_QUEUED, self._settings.max_items)

    def _follow(self, catalog: RegistrySnapshot) -> None:
        for name in [name for name in self._flows if name not in catalog]:
            del self._flows[name]
        for pending in self._open:
            if pending.model and pending.model.name not in catalog:
                pending.wake()

    def _start_over(self, pending: InflightRequest) -> None:
        self._exchange.withdraw(pending)
        pending.start_over()

    async def _fail(self, pending: InflightRequest, position: int, failure: Failure) -> None:
        """A revision that cannot be loaded refuses its callers only if no other is on its way."""
        if failure.code != LoadError.code or pending.spool.has_begun:
            raise failure.as_error(f"inputs[{position}]: " if pending.call.is_list else "")
        self._start_over(pending)
        assert pending.model
        while pending.model.name in (catalog := await self._mirror.latest()):
            model = catalog.find(pending.model.name)
            if model.revision != pending.model.revision:
                return
            if model.error:
                raise LoadError(f"{failure.message}; nor can its update: {model.error}")
            if not (model.draft or model.successor) or pending.deadline.left() < 2 * RETRY_SECONDS:
                raise failure.as_error()
            await asyncio.sleep(RETRY_SECONDS)

    async def _missed(self, pending: InflightRequest) -> BatchyardError:
        """Says what the request was waiting for when its deadline came."""
        pending.note_miss()
        if pending.spool.has_begun:
            return pending.deadline.passed("the stream had not ended")
        why, away = None if pending.model else "its pool had not checked the source yet", self._mirror.error
        with contextlib.suppress(TimeoutError):
            try:
                async with asyncio.timeout(LOCATE_SECONDS):
                    if pending.model and not away:
                        why = await self._locate(pending)
            except BrokerUnavailable as error:
                away = str(error)
        missed = pending.deadline.missed(away or why)
        return BrokerUnavailable(str(missed)) if away else missed

    async def _locate(self, pending: InflightRequest) -> str | None:
        pending.trail.missed_at = where = await self._exchange.intake.locate(next(iter(pending.out), ""))
        if where is None:
            return None
        if where.claimed:
            return f"it was still running in {where.stage}"
        return f"it was still waiting for {where.stage}, which is loading the model, busy or not running"
