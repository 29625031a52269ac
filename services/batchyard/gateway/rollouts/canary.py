"""Canary mode: the candidate answers a share of the requests, and the serving revision those that it fails.

A request goes to the candidate whole, under its caller's key, priority and quota. It stays in the model's own
admission state, so the limits on queued inputs hold for the two revisions together.
"""

import asyncio
import contextlib
import time
from collections import Counter
from typing import TypeVar

from batchyard.errors import BatchyardError, BrokerUnavailable, CallerLeft, DeadlineExceeded, QuotaExceeded
from batchyard.gateway.dispatch.admitted import AdmittedRequest
from batchyard.gateway.dispatch.inflight import InflightRequest, queue_limit
from batchyard.gateway.requests import Deadline, Render
from batchyard.gateway.rollouts.candidate_runs import CandidateRun, CandidateTraffic
from batchyard.gateway.rollouts.evidence import failure_code
from batchyard.gateway.telemetry.usage import WorkDone
from batchyard.messages import RolloutCandidate

T = TypeVar("T")

TIMEOUT_SHARE = 0.5
"""The share of a request's timeout in which the candidate must answer, or begin its stream."""
QUEUE_SHARE = 0.5
"""The share of a key's room in the queue that may wait for the candidate, which may be stuck."""
LOAD_CHECK_SECONDS = 0.25


class Canary:
    """Answers the requests of one model while its candidate is a canary, and counts how each one went."""

    def __init__(self, traffic: CandidateTraffic) -> None:
        self._traffic, self._runner, self._evidence = traffic, traffic.runner, traffic.evidence
        self._queued = Counter[str]()
        """The inputs that are with the candidate, by the name of their key."""

    async def answer(self, admitted: AdmittedRequest, render: Render[T]) -> T:
        if self._traffic.draws(admitted):
            if self._has_room(admitted):
                return await self._answer_by_candidate(admitted, render)
            self._evidence.count_dropped()
        started = time.monotonic()
        try:
            rendered = await render(await self._runner.run(InflightRequest(self._runner.services, admitted)))
        except BatchyardError as error:
            if failure := failure_code(error, has_streamed=admitted.chunks.has_started):
                self._evidence.count_serving(failure)
            raise
        self._evidence.count_serving(None, time.monotonic() - started)
        return rendered

    def _has_room(self, admitted: AdmittedRequest) -> bool:
        limit = queue_limit(admitted.model, self._runner.services.settings)
        limit = min(limit, admitted.tenant.quota.max_queued or limit)
        queued = self._queued[admitted.tenant.name]
        return not queued or queued + len(admitted.request.inputs) <= QUEUE_SHARE * limit

    async def _answer_by_candidate(self, admitted: AdmittedRequest, render: Render[T]) -> T:
        candidate, started = admitted.model.candidate, time.monotonic()
        assert candidate
        run = CandidateRun(self._traffic, admitted, candidate)
        try:
            rendered = await self._run_within_limits(run, render)
        except BaseException as error:
            fault, has_timed_out = run.fault(error), isinstance(error, DeadlineExceeded)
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
        if has_timed_out and await self._is_loaded(candidate):
            fault = DeadlineExceeded.code
        return await self._fall_back(admitted, run.inflight, fault, render)

    async def _run_within_limits(self, run: CandidateRun, render: Render[T]) -> T:
        admitted = run.inflight.admitted
        deadline = Deadline(TIMEOUT_SHARE * admitted.options.timeout_for(admitted.model))
        timer = asyncio.get_running_loop().call_later(
            deadline.seconds, lambda: run.inflight.give_up(deadline.no_answer_error(None))
        )
        key, count = admitted.tenant.name, len(admitted.request.inputs)
        self._queued[key] += count
        try:
            result = await run.answers(deadline)
        finally:
            timer.cancel()
            self._queued[key] -= count
        return await render(result)

    async def _is_loaded(self, candidate: RolloutCandidate) -> bool:
        """Return False if a timeout may be due to a pool that is waking up, a reload, or Redis's absence."""
        with contextlib.suppress(BrokerUnavailable, TimeoutError):
            async with asyncio.timeout(LOAD_CHECK_SECONDS):
                return await self._traffic.loader.is_loaded(candidate.revision)
        return False

    async def _fall_back(
        self, admitted: AdmittedRequest, failed: InflightRequest, fault: str | None, render: Render[T]
    ) -> T:
        """Answer with the serving revision. The caller is neither shown nor charged the candidate's work."""
        admitted.chunks.clear()
        admitted.chunks.reservation.resize_answers(0)  # A failed rendering may have reserved some too.
        telemetry = admitted.telemetry
        telemetry.work, telemetry.timings, telemetry.missed_at = WorkDone(), (), None
        telemetry.revision, telemetry.is_candidate = "", False
        inflight = InflightRequest(self._runner.services, admitted, after=failed)
        try:
            rendered = await render(await self._runner.run(inflight))
        except BaseException as error:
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
