"""Applies the circuit breakers to a gateway's requests. The rules are in `policy.breaker`."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import secrets
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from batchyard.broker.breaker_client import BreakerClient, RecordChange, SharedRecords
from batchyard.broker.gateway_client import QUICK_READ_SECONDS
from batchyard.errors import BatchyardError, BreakerOpen, BrokerUnavailable, ItemLost
from batchyard.gateway.models.registry_cache import RegistryCache
from batchyard.gateway.requests import InferenceResult
from batchyard.messages import (
    Breaker,
    CrashRecord,
    FatalCall,
    RolloutPhase,
    ServedModel,
    Strike,
    read_chunk_id,
)
from batchyard.policy import breaker as rules
from batchyard.policy.breaker import TrialResult

if TYPE_CHECKING:
    from batchyard.gateway.dispatch.inflight import InflightRequest

log = logging.getLogger(__name__)

POLL_SECONDS = 1
RETRY_SECONDS = 0.2
MAX_UNWRITTEN_CHANGES = 1000
MAX_ABANDONED_ATTEMPTS = 20_000


@dataclass(slots=True)
class _WatchedRequest:
    """What the breakers know about one request. It holds none of the request's data, and may outlive it."""

    revision: str
    """The revision that served when the request was admitted, or ""."""
    key: str
    trial: str = ""
    struck: dict[tuple[str, int], str] = field(default_factory=dict)
    """The `Strike.input` of each item that has been at a death, by revision and position."""
    on_fatal_call: Callable[[FatalCall], None] | None = None
    """This is set for a request to a candidate, whose deaths are its rollout's evidence and no strikes."""


class _Attempt(NamedTuple):
    request: _WatchedRequest
    positions: Sequence[int]
    is_quarantined: bool


class CircuitBreakers:
    """Refuses the requests that an open breaker blocks, and records the deaths that open one.

    Everything runs on the gateway's event loop. The crash records live in Redis, and each gateway keeps a
    copy, which it reads again every second. So a request costs no call to Redis unless it is a trial.

    A supervisor reports a death to the gateway of the call's first item, even if that item's caller has left.
    That gateway knows the item's key, and whether it was answered in the end, so it writes the strike.
    """

    def __init__(self, client: BreakerClient, registry: RegistryCache) -> None:
        self._client, self._registry = client, registry
        self._records: dict[str, CrashRecord] = {}
        self._clock_offset = 0.0
        self._requests: dict[InflightRequest, _WatchedRequest] = {}
        self._abandoned: OrderedDict[str, _Attempt] = OrderedDict()
        """The latest attempts that were cancelled, by id. A stage may still be running one."""
        self._unwritten: deque[tuple[str, RecordChange]] = deque(maxlen=MAX_UNWRITTEN_CHANGES)
        self._has_unwritten = asyncio.Event()
        self._starting_trials: set[tuple[str, str]] = set()
        self._redis_lock = asyncio.Lock()
        """Keeps the calls to Redis in order, so that an older reading never replaces a newer one."""

    @property
    def _now(self) -> float:
        return time.monotonic() + self._clock_offset

    async def run(self) -> None:
        """Write this gateway's changes as they are made, and poll for those of the others."""
        while True:
            try:
                await self._sync()
            except BrokerUnavailable:  # The dispatcher logs the outage.
                await asyncio.sleep(RETRY_SECONDS)
                continue
            if not self._unwritten:
                self._has_unwritten.clear()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._has_unwritten.wait(), POLL_SECONDS)

    async def close(self) -> None:
        await self._client.close()

    def check(self, model: ServedModel, key: str) -> None:
        """Raise `BreakerOpen` if a breaker blocks this key, and no trial is due."""
        blocking = self._blocking(model.revision.id if model.revision else "", key)
        if blocking and not rules.is_trial_due(blocking, self._now):
            raise self._refusal(blocking[0])

    def blocks(self, model: ServedModel, key: str) -> bool:
        """Return whether a breaker of the serving revision is open for this key, even if a trial is due."""
        return model.revision is not None and bool(self._blocking(model.revision.id, key))

    async def guard(
        self, inflight: InflightRequest, on_fatal_call: Callable[[FatalCall], None] | None = None
    ) -> InferenceResult:
        """Run a request unless a breaker blocks it, and end it with `BreakerOpen` if one opens meanwhile.

        A request to a candidate is never a trial. Its deaths are passed to `on_fatal_call`, and open no
        breaker, even if the candidate differs from the serving revision only in its parameters.
        """
        model, key = inflight.admitted.model, inflight.admitted.tenant.name
        request = _WatchedRequest(model.revision.id if model.revision else "", key)
        result = None
        try:
            if inflight.candidate:
                request.on_fatal_call = on_fatal_call or (lambda _: None)
            elif self._blocking(request.revision, key):
                await self._begin_trial(request, model)
                inflight.items.is_trial = bool(request.trial)
            self._requests[inflight] = request
            answers = await inflight.run()
            result = TrialResult.HARMLESS if inflight.admitted.request.is_inspection else TrialResult.ANSWERED
            return answers
        except BatchyardError as error:
            if error.code == ItemLost.code:
                result = TrialResult.LOST
            raise
        finally:
            self._requests.pop(inflight, None)
            if inflight.abandoned or request.struck or request.trial:
                unanswered = TrialResult.ABANDONED if inflight.abandoned else TrialResult.HARMLESS
                self._finish(inflight, request, result or unanswered)

    def on_fatal_call(self, call: FatalCall) -> None:
        """Record a supervisor's notice. It arrives just before the replies that report the lost items."""
        model = self._model_of(call.revision)
        attempt, is_over = self._find_attempt(read_chunk_id(call.item)[0])
        if model and call.is_batch and _shares_batches_with_candidate(model):
            call = replace(call, is_certain=False)  # The items' replays will show whose parameters it was.
        if attempt and attempt.request.on_fatal_call:
            attempt.request.on_fatal_call(call)
            return
        if model is None:
            return
        strike = Strike(call, "", call.item, rules.points_for(call, is_quarantined=False), True)
        if attempt:
            request = attempt.request
            strike = Strike(
                replace(call, is_batch=call.is_batch or len(attempt.positions) > 1),
                request.key,
                request.struck.setdefault((call.revision, attempt.positions[0]), call.item),
                rules.points_for(call, is_quarantined=attempt.is_quarantined),
                call.is_certain or is_over,
            )
        elif not call.is_certain:  # The notice is late, and another replica may have answered the item.
            return
        is_trial = bool(attempt and attempt.request.trial)
        self._change(
            call.revision,
            partial(rules.record_strike, strike=strike, is_trial=is_trial, timeout=model.timeout),
        )

    def _find_attempt(self, id: str) -> tuple[_Attempt | None, bool]:
        """Return an attempt if it is known, and whether its request has ended."""
        for inflight, request in self._requests.items():
            if positions := inflight.items.sent.get(id) or inflight.items.awaiting_blame.get(id):
                return _Attempt(request, positions, inflight.items.is_quarantined(positions[0])), False
        return self._abandoned.get(id), True

    async def _begin_trial(self, request: _WatchedRequest, model: ServedModel) -> None:
        """Make a blocked request the one trial of all gateways, or raise `BreakerOpen`."""
        self.check(model, request.key)
        if (scope := (request.revision, request.key)) not in self._starting_trials:
            self._starting_trials.add(scope)
            request.trial = trial = secrets.token_hex(6)

            def begin(record: CrashRecord, now: float) -> CrashRecord:
                return rules.begin_trial(record, request.key, trial, model.timeout, now)

            try:
                async with asyncio.timeout(QUICK_READ_SECONDS), self._redis_lock:
                    self._adopt(await self._client.update(request.revision, begin))
            except (BrokerUnavailable, TimeoutError):
                log.warning("%s: no trial can begin, because Redis cannot be used", model.name)
            finally:
                self._starting_trials.remove(scope)
        if refusal := self._refusal_of(request.revision, request):
            raise refusal

    def _finish(self, inflight: InflightRequest, request: _WatchedRequest, result: TrialResult) -> None:
        for id, positions in inflight.abandoned.items():
            self._abandoned[id] = _Attempt(request, positions, inflight.items.is_quarantined(positions[0]))
        while len(self._abandoned) > MAX_ABANDONED_ATTEMPTS:
            self._abandoned.popitem(last=False)
        for (revision, position), input in request.struck.items():
            is_answered = inflight.items.is_answered(position)
            self._change(revision, partial(rules.settle_input, input=input, is_answered=is_answered))
        if trial := request.trial:
            self._change(request.revision, lambda record, now: rules.end_trial(record, trial, result, now))

    def _blocking(self, revision: str, key: str) -> list[Breaker]:
        record = self._records.get(revision)
        return rules.blocking(record, key, self._now) if record else []

    def _refusal_of(self, revision: str, request: _WatchedRequest) -> BreakerOpen | None:
        """Return the error for a request that a breaker blocks, unless it is that breaker's trial."""
        blocking = self._blocking(revision, request.key)
        breaker = next((each for each in blocking if not request.trial or each.trial != request.trial), None)
        return self._refusal(breaker) if breaker else None

    def _refusal(self, breaker: Breaker) -> BreakerOpen:
        shown = breaker.shown_at(self._now)
        seconds = max(shown.retry_after, 1)
        return BreakerOpen(f"{shown.message}. Try again in {seconds} s", seconds)

    def _change(self, revision: str, change: RecordChange) -> None:
        """Apply a change to the copy at once, so that no refused item is replayed, and queue it for Redis."""
        self._unwritten.append((revision, change))
        self._has_unwritten.set()
        changed = change(self._records.get(revision, CrashRecord()), self._now)
        self._set_records(self._records | {revision: changed})

    def _adopt(self, shared: SharedRecords) -> None:
        """Replace the copy with Redis's records, plus the changes that Redis has yet to get."""
        self._clock_offset = shared.now - time.monotonic()
        records = dict(shared.by_revision)
        for revision, change in self._unwritten:
            records[revision] = change(records.get(revision, CrashRecord()), shared.now)
        self._set_records(records)

    def _set_records(self, records: dict[str, CrashRecord]) -> None:
        before, self._records = self._records, records
        changed = {
            id for id, record in records.items() if record.breakers != before.get(id, CrashRecord()).breakers
        }
        for revision in changed:
            self._log_changes(revision, before.get(revision, CrashRecord()), records[revision])
        for inflight, request in self._requests.items() if changed else ():
            sent_to = inflight.sent_to.revision if inflight.sent_to else None
            if refusal := self._refusal_of(sent_to.id if sent_to else request.revision, request):
                inflight.refuse(refusal)

    def _log_changes(self, revision: str, before: CrashRecord, after: CrashRecord) -> None:
        name = model.name if (model := self._model_of(revision)) else revision
        backoffs = {each.key: each.backoff for each in before.breakers if each.is_open}
        for each in after.breakers:
            if each.is_open and backoffs.get(each.key) != each.backoff:
                message = each.shown_at(self._now).message
                log.warning("%s: %s. It is tried again after %.0f s", name, message, each.backoff)
            elif not each.is_open and each.key in backoffs:
                whom = f"the key {each.key!r}" if each.key else "the model"
                log.info("%s: a trial request was answered, so %s is served again", name, whom)

    def _model_of(self, revision: str) -> ServedModel | None:
        models = self._registry.snapshot.models if self._registry.snapshot else []
        return next((each for each in models if each.revision and each.revision.id == revision), None)

    async def _sync(self) -> None:
        """Write the oldest change, if any, and read the records. A change that fails is repeated."""
        async with self._redis_lock:
            first = self._unwritten[0] if self._unwritten else None
            shared = await (self._client.update(*first) if first else self._client.read())
            if first and self._unwritten[0] is first:  # A full queue may have dropped it meanwhile.
                self._unwritten.popleft()
            self._adopt(shared)


def _shares_batches_with_candidate(model: ServedModel) -> bool:
    candidate = model.candidate
    if candidate is None or candidate.phase is RolloutPhase.REJECTED:
        return False
    return candidate.revision == model.revision
