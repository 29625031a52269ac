"""The state machine of one request, from its admission to its last reply.

A request is split into items, one for each input. Sending an item to the stages is an attempt, and each
attempt has its own id. When an attempt is lost, because a process died or Redis forgot it, the gateway
replays the item under a new id. Only the last attempt counts, so each item gets exactly one answer.

A first attempt may carry a block of items. If a block is lost, or a stage refuses it, its items are sent
again singly.
"""

import asyncio
import enum
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec

from batchyard.broker.gateway_client import GatewayClient
from batchyard.broker.submission import Receipt, Submission
from batchyard.errors import BatchyardError, BrokerUnavailable, CallerLeft, ItemLost, LoadError, UnknownModel
from batchyard.gateway.dispatch.admitted import AdmittedRequest
from batchyard.gateway.dispatch.chunks import ReorderBuffer
from batchyard.gateway.dispatch.dispatcher import Dispatcher
from batchyard.gateway.dispatch.payloads import build_payload
from batchyard.gateway.dispatch.refusals import refusal_error
from batchyard.gateway.dispatch.timeouts import timeout_error
from batchyard.gateway.models.registry_cache import RegistryCache
from batchyard.gateway.models.resolver import ModelResolver, pause_for_revision
from batchyard.gateway.requests import Deadline, InferenceResult
from batchyard.messages import (
    ANY_DOMAIN,
    QUARANTINE,
    Blame,
    Failure,
    Queue,
    Reply,
    RolloutCandidate,
    ServedModel,
    block_id,
    read_chunk_id,
    tenant_suffix,
)
from batchyard.policy.admission import Applicant
from batchyard.policy.blocks import BlockPlanner
from batchyard.policy.poison import AttemptHistory, blame_for_each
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
    event loop, call `take_submission` and the `on_*` methods, which record what happened and wake `run`.

    All the answers of a request come from one revision. A stream is never replayed once its caller may have
    seen a chunk. However `run` ends, the request's remaining items are withdrawn from the stages.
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
        self._places: dict[str, float | None] = {}
        """Where Redis first put the request in a revision's queues. A replayed item keeps its place."""

        # Each item is unsent, sent or answered. It is identified by its position in the inputs.
        self._unsent = list(range(len(request.inputs)))
        self.sent: dict[str, Sequence[int]] = {}
        """The positions of the items in each attempt that Redis has or is being sent, by its id."""
        self._answers: dict[int, Reply] = {}
        self._may_form_blocks = len(request.inputs) > 1 and (request.is_packed or not self._has_media)
        """This turns false once an attempt has failed, so that what is sent again goes singly."""

        self._is_accepted: bool = after is not None and after._is_accepted
        """Whether Redis has accepted this request."""
        self.sent_to = admitted.model if self._is_accepted else None
        """The model that the items are addressed to, or None before they are first sent."""
        self._registry_version = ""
        self._is_stale = False
        self._rejection: BatchyardError | None = None
        self._given_up: BatchyardError | None = None
        self._failure: tuple[int, Failure] | None = None
        """The position and the failure of the first item that failed."""

        self.awaiting_blame: dict[str, Sequence[int]] = {}
        """The lost attempts for which a supervisor may yet report a crash, in the same form as `sent`."""
        self.abandoned: dict[str, Sequence[int]] = {}
        """The attempts that were still sent when the request ended. A stage may yet be running one."""
        self.is_trial = False
        """Whether this is a circuit breaker's trial, which is not replayed after a crash."""
        self._histories: dict[int, AttemptHistory] = defaultdict(AttemptHistory)
        self._streams: dict[str, ReorderBuffer] = {}
        """The chunks of the attempts that have turned out to be streams, by attempt id."""
        self._changed = asyncio.Event()

    @property
    def state(self) -> RequestState:
        """The current state. Several events can arrive together, and the first match below decides."""
        if len(self._answers) == len(self._request.inputs):
            return RequestState.ANSWERED
        if self._rejection:
            return RequestState.REJECTED
        if self._failure:
            return RequestState.ITEM_FAILED
        if self._unsent:
            return RequestState.STALE if self._is_stale else RequestState.UNSENT
        return RequestState.WAITING

    @property
    def failed_at(self) -> int:
        """The position of the first item that failed, or 0 if none has."""
        return self._failure[0] if self._failure else 0

    @property
    def has_lost_items(self) -> bool:
        return bool(self._histories)

    @property
    def _has_media(self) -> bool:
        return any(isinstance(each, bytes) for each in self._request.inputs)

    @property
    def _planner(self) -> BlockPlanner:
        assert self.sent_to and self.sent_to.revision
        return self._services.block_planners[self.sent_to.revision.id]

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
            self.abandoned = self.sent.copy()
            self._services.dispatcher.withdraw(self)
            self._admission.leave(self._flow, count - len(self._answers))
        replies = [self._answers[position] for position in range(count)]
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
        if name not in registry or registry.find(name).name != name:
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
        self._admission.adjust(self._flow, len(self._answers))
        self._unsent, self._answers, self._failure = list(range(len(self._request.inputs))), {}, None
        self._histories.clear()
        self._streams.clear()
        self._chunks.clear()

    async def _fail_or_restart(self) -> None:
        """Raise the item's failure, unless its revision cannot load and an update may yet replace it."""
        assert self._failure and self.sent_to
        position, failure = self._failure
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
        attempt, services = next(iter(self.sent), "") if self.sent_to else None, self._services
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
        parameters = msgspec.json.encode(model.parameters | request.parameters)
        items, suffix, timeout = {}, tenant_suffix(self._tenant.name), self._deadline.remaining()
        for positions in self._plan_attempts(model):
            attempt = block_id(new_id() + suffix, len(positions)) if positions[1:] else new_id() + suffix
            self.sent[attempt], history = positions, self._histories.get(positions[0])
            items[attempt] = build_payload(self.admitted, positions, parameters, model.timeout, history)
        self._unsent = []
        kind = "media" if isinstance(request.inputs[0], bytes) else "json"
        is_quarantined = bool(self._histories) and any(payload.alone for payload in items.values())
        return Submission(
            self._registry_version,
            model.pool,
            Queue(ANY_DOMAIN, model.revision.id, QUARANTINE if is_quarantined else kind),
            timeout,
            items,
            self._options.priority,
            max_queued=queue_limit(model, self._services.settings),
            max_batch=model.revision.max_batch,
            model=model.name,
            quota=self._tenant.quota,
            goes_first=self._admission.goes_first(timeout, time.monotonic()),
            is_replay=self._is_accepted,
            place=self._places.get(model.revision.id),
            positions=[self.sent[attempt][0] for attempt in items],
        )

    def _plan_attempts(self, model: ServedModel) -> list[Sequence[int]]:
        """Return the positions of the items in each attempt."""
        assert model.revision
        # Some items of a refused block run twice, which a user who turns replay off may not want.
        if not self._may_form_blocks or (model.is_custom and not self._services.settings.replay):
            return [(position,) for position in self._unsent]
        runs = self._planner.plan(self._sizes(self._unsent), model.revision.max_batch, time.monotonic())
        return [self._unsent[run.start : run.stop] for run in runs]

    def _sizes(self, positions: Sequence[int]) -> list[int]:
        return [len(self._request.inputs[position]) for position in positions]

    def unsent_size(self) -> tuple[int, int]:
        """Return the number of unsent items, and the bytes of their inputs."""
        return len(self._unsent), sum(self._sizes(self._unsent))

    def audited_id(self, attempt: str) -> str:
        """Return the id that Redis must hold for an attempt to go on: its own, or its missing chunk's."""
        return self._streams[attempt].awaited_id if attempt in self._streams else attempt

    def is_answered(self, position: int) -> bool:
        return position in self._answers

    def is_quarantined(self, position: int) -> bool:
        return position in self._histories and self._histories[position].is_quarantined

    def refuse(self, error: BatchyardError) -> None:
        """End the request with this error, unless one of its items has already failed."""
        if not self._failure:
            self._rejection = error
            self.wake()

    def give_up(self, error: BatchyardError) -> None:
        """End the request with this error, unless it is a stream that has begun by then."""
        self._given_up = self._given_up or error
        self.wake()

    def on_accepted(self, submission: Submission, receipt: Receipt) -> None:
        self._places.setdefault(submission.queue.revision, receipt.place)
        self._is_accepted = True

    def on_returned(self, attempt: str) -> None:
        """Mark an attempt's items as unsent again, because Redis did not accept it."""
        self._unsent += self.sent.pop(attempt)
        self.wake()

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

    def on_reply(self, reply: Reply) -> None:
        self._telemetry.work.add_reply(reply)
        if reply.item in self.awaiting_blame:
            self._on_late_blame(reply)
        elif reply.item not in self.sent or reply.chunks is not None or reply.item in self._streams:
            self._on_stream_reply(reply)
        else:
            self._finish_attempt(self._chunks.admit(reply))

    def _on_stream_reply(self, reply: Reply) -> None:
        attempt, number = read_chunk_id(reply.item)
        if attempt not in self._streams:
            self._streams[attempt] = ReorderBuffer(attempt, self._chunks)
        if final := self._streams[attempt].add(number, reply):
            del self._streams[attempt]
            self._finish_attempt(final)

    def _finish_attempt(self, reply: Reply) -> None:
        positions, failure = self.sent.pop(reply.item), reply.failure
        if reply.timings and not self._failure and not self._chunks.has_started:
            self._telemetry.timings = reply.timings
        if failure is None:
            self._record_answers(positions, reply)
            if len(self._answers) < len(self._request.inputs):
                return
        elif failure.code == ItemLost.code:
            self._replay(positions, reply, failure)
        elif len(positions) > 1 and reply.failed_at is None:
            self._planner.record_refusal(time.monotonic())
            self._resend(positions)
        else:
            self._fail(positions[reply.failed_at or 0], failure)
        self.wake()

    def _record_answers(self, positions: Sequence[int], reply: Reply) -> None:
        now, waited = time.monotonic(), sum(each.wait for each in reply.timings) / 1000
        self._answers.update(zip(positions, reply.answers or [reply], strict=True))
        self._admission.record_answer(waited, now, len(positions))
        self._admission.adjust(self._flow, -len(positions))
        if self._may_form_blocks and reply.chunks is None:
            self._planner.record_answer(self._sizes(positions), reply.timings, now)
            if reply.short_turn:
                self._planner.record_short_turn(now)

    def _replay(self, positions: Sequence[int], reply: Reply, loss: Failure) -> None:
        """Mark the items of a lost attempt as unsent, or record the failure that ends the request."""
        if self._chunks.has_started:
            cut = ItemLost(f"the stream was cut, and is not begun again: {loss.message}")
            self._fail(positions[0], Failure.of(cut))
        elif not self._services.settings.replay or (self.is_trial and reply.blame is not Blame.NONE):
            self._fail(positions[0], loss)
        else:
            if reply.blame is Blame.NONE:
                self.awaiting_blame[reply.item] = positions
            if self._record_loss(positions, loss, reply.blame):
                self._resend(positions)
                self._telemetry.replays += len(positions)

    def _on_late_blame(self, reply: Reply) -> None:
        """Count a crash against an attempt whose loss was noticed before the supervisor reported it."""
        if reply.failure and reply.blame is not Blame.NONE:
            self._record_loss(self.awaiting_blame.pop(reply.item), reply.failure, reply.blame, is_late=True)

    def _record_loss(
        self, positions: Sequence[int], loss: Failure, blame: Blame, *, is_late: bool = False
    ) -> bool:
        """Add a loss to each item's history. Return False if one has failed as a poison item."""
        for position in positions:
            history = self._histories[position]
            failure = history.record(loss.message, blame_for_each(blame, len(positions)), is_late=is_late)
            if failure and position not in self._answers:
                self._fail(position, failure)
                return False
        return True

    def _resend(self, positions: Sequence[int]) -> None:
        self._unsent += positions
        self._may_form_blocks = False

    def _fail(self, position: int, failure: Failure) -> None:
        self._failure = self._failure or (position, failure)
        self.wake()
