"""Canary mode: the candidate answers a share of the requests, and the serving revision those that it fails.

A request goes to the candidate whole, under its caller's key, priority and quota. It stays in the model's own
admission state, so the limits on queued inputs hold for the two revisions together.
"""

import asyncio
import time
from collections import Counter, deque
from typing import TypeVar

from batchyard.errors import BatchyardError, BreakerOpen, CallerLeft, ModelError, QuotaExceeded
from batchyard.gateway.dispatch.admitted import AdmittedRequest
from batchyard.gateway.dispatch.inflight import InflightRequest, queue_limit
from batchyard.gateway.requests import Deadline, Render
from batchyard.gateway.rollouts.candidate_runs import CandidateRun, CandidateTraffic
from batchyard.gateway.rollouts.evidence import failure_code
from batchyard.gateway.telemetry.usage import WorkDone

T = TypeVar("T")

TIMEOUT_SHARE = 0.5
"""The share of a request's timeout in which the candidate must answer, or begin its stream."""
HEADROOM = 0.8
"""The serving revision's latency must be within this share of the time that a fall-back would have."""
QUEUE_SHARE = 0.5
"""The share of a key's room in the queue that may wait for the candidate, which may be stuck."""
RECENT_REQUESTS = 16
"""The serving revision is expected to need as long as the slowest of this many of its latest requests."""

_FATAL_CODES = ModelError.code, BreakerOpen.code
"""How a request ends when its input keeps ending a process."""


class Canary:
    """Answers the requests of one model while its candidate is a canary, and counts how each one went."""

    def __init__(self, traffic: CandidateTraffic) -> None:
        self._traffic, self._runner, self._evidence = traffic, traffic.runner, traffic.evidence
        self._queued = Counter[str]()
        """The inputs that are with the candidate, by the name of their key."""
        self._serving_seconds = deque([0.0], maxlen=RECENT_REQUESTS)

    async def answer(self, admitted: AdmittedRequest, render: Render[T]) -> T:
        if self._traffic.draws(admitted):
            if self._has_room(admitted) and self._has_time(admitted):
                assert admitted.model.candidate
                run = CandidateRun(self._traffic, admitted, admitted.model.candidate)
                run.crashes.hold()
                try:
                    return await self._answer_by_candidate(admitted, run, render)
                finally:
                    run.crashes.settle(is_input_at_fault=False)
            self._evidence.count_dropped()
        started = time.monotonic()
        try:
            rendered = await self._serve(InflightRequest(self._runner.services, admitted), render)
        except BatchyardError as error:
            if failure := failure_code(error, has_streamed=admitted.chunks.has_started):
                self._evidence.count_serving(failure)
            raise
        self._evidence.count_serving(None, time.monotonic() - started)
        return rendered

    async def _serve(self, inflight: InflightRequest, render: Render[T]) -> T:
        """Answer with the serving revision, and note how long that took."""
        telemetry, started = inflight.admitted.telemetry, time.monotonic()
        try:
            return await render(await self._runner.run(inflight))
        finally:
            # A stream cannot fall back once it has begun, so only the time to its first chunk matters.
            self._serving_seconds.append(telemetry.latency or time.monotonic() - started)

    def _has_time(self, admitted: AdmittedRequest) -> bool:
        """Return whether the serving revision could still answer after the candidate had used its share."""
        timeout = admitted.options.timeout_for(admitted.model)
        return max(self._serving_seconds) < HEADROOM * (1 - TIMEOUT_SHARE) * timeout

    def _has_room(self, admitted: AdmittedRequest) -> bool:
        limit = queue_limit(admitted.model, self._runner.services.settings)
        limit = min(limit, admitted.tenant.quota.max_queued or limit)
        queued = self._queued[admitted.tenant.name]
        return not queued or queued + len(admitted.request.inputs) <= QUEUE_SHARE * limit

    async def _answer_by_candidate(
        self, admitted: AdmittedRequest, run: CandidateRun, render: Render[T]
    ) -> T:
        started = time.monotonic()
        try:
            rendered = await self._run_within_limits(run, render)
        except BaseException as error:
            fault = run.fault(error)
            has_caller_ended = not isinstance(error, Exception) or isinstance(
                error, CallerLeft | QuotaExceeded
            )
            if has_caller_ended or admitted.chunks.has_started:
                self._count(fault)
                raise
            error.__traceback__ = None  # It refers to the request, which refers to the error.
        else:
            self._evidence.count_candidate(None, time.monotonic() - started)
            return rendered
        return await self._fall_back(admitted, run, fault, render)

    async def _run_within_limits(self, run: CandidateRun, render: Render[T]) -> T:
        admitted = run.inflight.admitted
        deadline = Deadline(TIMEOUT_SHARE * admitted.options.timeout_for(admitted.model))
        timer = asyncio.create_task(_give_up_at(deadline, run.inflight))
        key, count = admitted.tenant.name, len(admitted.request.inputs)
        self._queued[key] += count
        try:
            result = await run.answers(deadline)
        finally:
            timer.cancel()
            self._queued[key] -= count
        return await render(result)

    async def _fall_back(
        self, admitted: AdmittedRequest, failed: CandidateRun, fault: str | None, render: Render[T]
    ) -> T:
        """Answer with the serving revision. The caller is neither shown nor charged the candidate's work."""
        admitted.chunks.clear()
        admitted.chunks.reservation.resize_answers(0)  # A failed rendering may have reserved some too.
        telemetry = admitted.telemetry
        telemetry.work, telemetry.timings, telemetry.missed_at = WorkDone(), (), None
        telemetry.revision, telemetry.is_candidate = "", False
        inflight = InflightRequest(self._runner.services, admitted, after=failed.inflight)
        try:
            rendered = await self._serve(inflight, render)
        except BaseException as error:
            is_fatal = isinstance(error, BatchyardError) and error.code in _FATAL_CODES
            if is_fatal and inflight.items.has_lost_any:
                failed.crashes.settle(is_input_at_fault=True)
            has_failed = failure_code(error, has_streamed=admitted.chunks.has_started) is not None
            self._count(fault if has_failed else None, has_serving_failed=True)
            raise
        self._count(fault)
        return rendered

    def _count(self, fault: str | None, *, has_serving_failed: bool = False) -> None:
        """Count a request that the candidate did not answer."""
        if fault:
            self._evidence.count_candidate(fault, has_serving_failed=has_serving_failed)
        else:
            self._evidence.count_dropped()


async def _give_up_at(deadline: Deadline, inflight: InflightRequest) -> None:
    await asyncio.sleep(deadline.remaining())
    if not inflight.admitted.chunks.has_started:
        inflight.give_up(await inflight.no_answer_error(deadline))
