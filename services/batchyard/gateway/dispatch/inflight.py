"""The state machine of one request, from its admission to its last reply.

It decides which revision the request goes to, when its items are sent, and how it ends. `items.ItemTracker`
keeps track of each item.
"""

import asyncio
import enum
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from batchyard.broker.gateway_client import GatewayClient
from batchyard.broker.submission import Receipt, Submission
from batchyard.errors import BatchyardError, BrokerUnavailable, CallerLeft, LoadError, UnknownModel
from batchyard.gateway.dispatch.admitted import AdmittedRequest
from batchyard.gateway.dispatch.dispatcher import Dispatcher
from batchyard.gateway.dispatch.items import ItemTracker
from batchyard.gateway.dispatch.refusals import refusal_error
from batchyard.gateway.dispatch.timeouts import timeout_error
from batchyard.gateway.models.registry_cache import RegistryCache
from batchyard.gateway.models.resolver import ModelResolver, pause_for_revision
from batchyard.gateway.requests import Deadline, InferenceResult
from batchyard.messages import ANY_DOMAIN, QUARANTINE, Queue, RolloutCandidate, ServedModel, tenant_suffix
from batchyard.policy.admission import Applicant
from batchyard.policy.blocks import BlockPlanner
from batchyard.settings import Settings

DEFAULT_MAX_QUEUED = 10_000
RETRY_SECONDS = 0.2


class RequestState(enum.Enum):
    """What an in-flight request must do next. Most requests go UNSENT, WAITING, ANSWERED."""

    UNSENT = enum.auto()
    """Some items must be sent: all of them at first, and later those that were lost. Next is WAITING."""
    WAITING = enum.auto()
    """Every unanswered item has been sent. Any other state can be next."""
    STALE = enum.auto()
    """Redis returned the items because the registry has changed. They are sent again after a refresh."""
    ITEM_FAILED = enum.auto()
    """An item has failed. The request fails too, unless a newer revision can run it, from UNSENT."""
    REJECTED = enum.auto()
    """Redis had no room for the items. The request fails."""
    ANSWERED = enum.auto()
    """Every item has its answer. The request succeeds."""


class DispatchServices(NamedTuple):
    """The parts of the gateway that every in-flight request uses."""

    settings: Settings
    broker: GatewayClient
    dispatcher: Dispatcher
    registry: RegistryCache
    models: ModelResolver
    block_planners: defaultdict[str, BlockPlanner]
    """The planner of each revision, by its id."""


def queue_limit(model: ServedModel, settings: Settings) -> int:
    """Return how many items of a model may be queued. By default, the longest allowed list fits."""
    return model.max_queued or max(DEFAULT_MAX_QUEUED, settings.max_items)


class InflightRequest:
    """Drives one request until it is answered, fails, times out or is abandoned by its caller.

    The request's own task calls `run`, which acts on `state` in a loop. The dispatcher's tasks, on the same
    event loop, call `take_submission` and the `on_*` methods here and in `items`. Those record what happened,
    and wake `run`.

    All the answers of a request come from one revision. However `run` ends, the request's remaining items are
    withdrawn from the stages.
    """

    def __init__(
        self,
        services: DispatchServices,
        admitted: AdmittedRequest,
        candidate: RolloutCandidate | None = None,
        *,
        after: "InflightRequest | None" = None,
    ) -> None:
        """With a `candidate`, the request goes to it and not to the serving revision.

        `after` is the same request's failed run on a candidate. Its deadline goes on, and if Redis accepted
        it, no limit or quota applies a second time.
        """
        self._services, self.admitted, self.candidate = services, admitted, candidate
        request, tenant, options = admitted.request, admitted.tenant, admitted.options
        self._request, self._tenant, self._options = request, tenant, options
        self._admission, self._chunks = admitted.admission, admitted.chunks
        self._telemetry, self.reservation = admitted.telemetry, admitted.chunks.reservation
        self._deadline: Deadline = after._deadline if after else Deadline(options.timeout_for(admitted.model))
        self._applicant = Applicant(len(request.inputs), options.priority, tenant.name, tenant.quota)
        self._flow = self._applicant.flow
        self._virtual_times: dict[str, float | None] = {}
        """The time that orders the request in each revision's queues. A replayed item keeps it."""

        self._changed = asyncio.Event()
        self.items = ItemTracker(admitted, self._flow, self._changed, may_replay=services.settings.replay)

        self._is_accepted: bool = after is not None and after._is_accepted
        """Whether Redis has accepted this request."""
        self.sent_to = admitted.model if self._is_accepted else None
        """The model that the items are addressed to, or None before they are first sent."""
        self._registry_version = ""
        self._is_stale = False
        self._rejection: BatchyardError | None = None
        self._given_up: BatchyardError | None = None
        self.abandoned: dict[str, Sequence[int]] = {}
        """The attempts that were still sent when the request ended. A stage may yet be running one."""

    @property
    def state(self) -> RequestState:
        """The current state. Several events can arrive together, and the first match below decides."""
        if not self.items.unanswered_count:
            return RequestState.ANSWERED
        if self._rejection:
            return RequestState.REJECTED
        if self.items.failure:
            return RequestState.ITEM_FAILED
        if self.items.unsent:
            return RequestState.STALE if self._is_stale else RequestState.UNSENT
        return RequestState.WAITING

    # The request's own task calls the methods from here to `no_answer_error`.

    async def run(self) -> InferenceResult:
        """Return the answers, or raise the error for the caller."""
        count, disconnected = len(self._request.inputs), self.admitted.disconnected
        self._admission.enter(self._flow, count)
        if disconnected:
            disconnected.add_done_callback(self.wake)
        try:
            async with asyncio.timeout(self._deadline.remaining()):
                while self.state is not RequestState.ANSWERED:
                    await self._step()
                    if disconnected and disconnected.done():
                        raise CallerLeft("the caller hung up")
        except TimeoutError:
            raise await self._deadline_error() from None
        finally:
            if disconnected:
                disconnected.remove_done_callback(self.wake)
            self.abandoned = self.items.sent.copy()
            self._services.dispatcher.withdraw(self)
            self._admission.leave(self._flow, self.items.unanswered_count)
        replies = [self.items.answers[position] for position in range(count)]
        return InferenceResult(replies, self.sent_to or self.admitted.model)

    async def _step(self) -> None:
        if self._is_stale:
            await self._refresh_registry()
        model, registry_version = await self._current_model()
        if self._given_up and not self._chunks.has_started:
            raise self._given_up
        match self.state:
            case RequestState.UNSENT | RequestState.STALE if model.revision:
                self._send(model, registry_version)
                await self._wait()
            case RequestState.UNSENT | RequestState.STALE:
                self._restart_if_replaced(model)
                await pause_for_revision(model, self._deadline)
            case RequestState.WAITING:
                await self._wait()
            case RequestState.ITEM_FAILED:
                await self._fail_or_restart()
            case RequestState.REJECTED:
                assert self._rejection
                raise self._rejection

    async def _wait(self) -> None:
        await self._changed.wait()
        self._changed.clear()

    async def _refresh_registry(self) -> None:
        try:
            await self._services.registry.refresh()
        except BrokerUnavailable:
            await asyncio.sleep(RETRY_SECONDS)

    async def _current_model(self) -> tuple[ServedModel, str]:
        """Return the model as the cached registry has it now, and that registry's version.

        Once Redis has accepted a request, it stays with its model, even if the alias or the key changes.
        A stream that has begun stays with its candidate, whatever becomes of the rollout.
        """
        models, admitted = self._services.models, self.admitted
        if self.candidate and not self._chunks.has_started:
            return models.find_candidate(self.candidate)
        if not (self._is_accepted and self.sent_to):
            return await models.find_versioned(admitted.model_name, admitted.caller, self._options)
        registry, name = self._services.registry.snapshot, self.sent_to.name
        assert registry
        if not registry.has_model(name):
            raise UnknownModel(f"the model {name!r} was removed before it answered")
        return registry.find(name), registry.version

    def _send(self, model: ServedModel, registry_version: str) -> None:
        self._restart_if_replaced(model)
        if model is not self.admitted.model and not (self._is_accepted or self.candidate):
            self._identify_tenant_again(model)
        self.sent_to, self._registry_version, self._is_stale = model, registry_version, False
        self._telemetry.revision = model.revision_name or ""
        self._telemetry.is_candidate = self.candidate is not None
        self._services.dispatcher.send(self)

    def _identify_tenant_again(self, model: ServedModel) -> None:
        """Take the key's name and quota from a registry that is newer than the one that admitted the request.

        The request stays in the flow that it entered, since that is the one that it must leave.
        """
        self._tenant = tenant = self._services.models.tenant(model, self.admitted.caller)
        self._options = tenant.cap_priority(self._options)
        self._applicant = Applicant(self._applicant.size, self._options.priority, tenant.name, tenant.quota)

    def _restart_if_replaced(self, model: ServedModel) -> None:
        if self.sent_to and self.sent_to.revision_name != model.revision_name:
            self._restart()

    def _restart(self) -> None:
        """Withdraw every item and discard every answer, so that two revisions never share one list."""
        self._services.dispatcher.withdraw(self)
        self.items.reset()

    async def _fail_or_restart(self) -> None:
        """Raise the item's failure, unless its revision cannot load and an update may yet replace it."""
        assert self.items.failure and self.sent_to
        position, failure = self.items.failure
        if failure.code != LoadError.code or self._chunks.has_started or self.candidate:
            raise failure.as_error(f"inputs[{position}]: " if self._request.is_list else "")
        self._restart()
        while self.sent_to.name in (registry := await self._services.registry.latest()):
            model = registry.find(self.sent_to.name)
            if model.revision != self.sent_to.revision:
                return
            if model.error:
                raise LoadError(f"{failure.message}; nor can its update: {model.error}")
            if not (model.draft or model.successor) or self._deadline.remaining() < 2 * RETRY_SECONDS:
                raise failure.as_error()
            await asyncio.sleep(RETRY_SECONDS)

    async def _deadline_error(self) -> BatchyardError:
        """Return an error that says what the request was waiting for when its deadline passed."""
        self._admission.record_miss(self._deadline.seconds, time.monotonic())
        if self._chunks.has_started:
            return self._deadline.unfinished_stream_error()
        return await self.no_answer_error(self._deadline)

    async def no_answer_error(self, deadline: Deadline) -> BatchyardError:
        """Ask Redis where the request is, and note that in its telemetry. Any task may call this."""
        attempt, services = next(iter(self.items.sent), "") if self.sent_to else None, self._services
        return await timeout_error(
            deadline, attempt, services.broker, services.registry.error, self._telemetry
        )

    # Other tasks, mostly the dispatcher's, call the methods below. None of them waits.

    def wake(self, *_: object) -> None:
        """Make `run` look at the state again."""
        self._changed.set()

    def take_submission(self, new_id: Callable[[], str]) -> Submission:
        """Start a new attempt at each unsent item, and return them for the dispatcher to submit."""
        model, request = self.sent_to, self._request
        assert model and model.revision
        planner, suffix = self._services.block_planners[model.revision.id], tenant_suffix(self._tenant.name)
        timeout = self._deadline.remaining()
        payloads = self.items.start_attempts(model, planner, lambda: new_id() + suffix)
        kind = "media" if isinstance(request.inputs[0], bytes) else "json"
        is_quarantined = self.items.has_lost_any and any(payload.alone for payload in payloads.values())
        return Submission(
            self._registry_version,
            model.pool,
            Queue(ANY_DOMAIN, model.revision.id, QUARANTINE if is_quarantined else kind),
            timeout,
            payloads,
            self._options.priority,
            max_queued=queue_limit(model, self._services.settings),
            max_batch=model.revision.max_batch,
            model=model.name,
            quota=self._tenant.quota,
            goes_first=self._admission.goes_first(timeout, time.monotonic()),
            is_replay=self._is_accepted,
            virtual_time=self._virtual_times.get(model.revision.id),
            positions=[self.items.sent[attempt][0] for attempt in payloads],
            may_store=self.items.may_store,
        )

    def refuse(self, error: BatchyardError) -> None:
        """End the request with this error, unless one of its items has already failed."""
        if not self.items.failure:
            self._rejection = error
            self.wake()

    def give_up(self, error: BatchyardError) -> None:
        """End the request with this error, unless it is a stream that has begun by then."""
        self._given_up = self._given_up or error
        self.wake()

    def on_accepted(self, submission: Submission, receipt: Receipt) -> None:
        self._virtual_times.setdefault(submission.queue.revision, receipt.virtual_time)
        self._is_accepted = True

    def on_stale_registry(self) -> None:
        self._is_stale = True

    def on_refused(self, receipt: Receipt) -> None:
        assert self.sent_to
        limit = queue_limit(self.sent_to, self._services.settings)
        self._rejection = refusal_error(receipt, self._applicant, self._admission, limit)
        self.wake()

    def on_broker_full(self, error: BatchyardError) -> None:
        """Reject a new request. One that Redis accepted earlier keeps trying until its deadline."""
        if not self._is_accepted:
            self._rejection = error
            self.wake()
