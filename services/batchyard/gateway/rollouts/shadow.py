"""Shadow mode: the serving revision answers every request, and copies of some go to the candidate afterwards.

A copy waits in a short queue until `policy.shadow_pacing` lets it go. No caller ever waits for one.
"""

import asyncio
import contextlib
import math
import statistics
import time
from collections import deque
from dataclasses import dataclass
from typing import TypeVar

from batchyard.errors import BatchyardError, BrokerUnavailable, Overloaded
from batchyard.gateway.budget import MemoryBudget, MemoryReservation
from batchyard.gateway.dispatch.admitted import AdmittedRequest
from batchyard.gateway.dispatch.chunks import StreamBuffer
from batchyard.gateway.dispatch.inflight import InflightRequest
from batchyard.gateway.requests import Deadline, InferenceResult, Render
from batchyard.gateway.rollouts.candidate_calls import admit_own
from batchyard.gateway.rollouts.candidate_runs import CandidateRun, CandidateTraffic
from batchyard.gateway.rollouts.copies import MAX_TRANSCRIPT_BYTES, ShadowCopy, copy_of
from batchyard.gateway.rollouts.copy_sender import CopySender
from batchyard.gateway.rollouts.evidence import failure_code
from batchyard.gateway.telemetry.request import RequestTelemetry
from batchyard.messages import Revision
from batchyard.policy import shadow_pacing as pacing

T = TypeVar("T")

MAX_WAITING_COPIES = pacing.MAX_COPY_INPUTS
BUDGET_SHARE = 0.5
"""A copy is made only while the memory budget stays this empty."""
RELOAD_WAIT_SECONDS = 0.05
"""A copy that has waited this long in the pool may have waited for a load."""
MAX_TIMEOUT_COST_SECONDS = 0.25
"""The most that a copy which timed out is charged, so that a candidate that hangs is still rejected soon."""


@dataclass(eq=False)
class _HeldCopy:
    copy: ShadowCopy
    reservation: MemoryReservation
    run: CandidateRun | None = None


class Shadow:
    """Answers the requests of one model while its candidate is in shadow mode, and runs their copies."""

    def __init__(self, traffic: CandidateTraffic, sender: CopySender, budget: MemoryBudget) -> None:
        self._traffic, self._runner, self._evidence = traffic, traffic.runner, traffic.evidence
        self._sender, self._pacer, self._budget = sender, sender.pacer, budget
        self._waiting: deque[_HeldCopy] = deque()
        self._running: list[_HeldCopy] = []
        self._seconds_per_input = math.inf
        """What the last group cost, or 0 if the next should be full whatever it costs."""
        self._loads: int | None = None
        """How often the candidate had been loaded, when that was last looked up."""
        self.paused_until, self._is_closed = -math.inf, False

    @property
    def has_copies(self) -> bool:
        return bool(self._waiting)

    async def answer(self, admitted: AdmittedRequest, render: Render[T]) -> T:
        is_drawn, is_probe, started = self._traffic.draws(admitted), self._pacer.is_idle, time.monotonic()
        if is_drawn and isinstance(admitted.chunks, StreamBuffer):
            admitted.chunks.keep_transcript(MAX_TRANSCRIPT_BYTES)
        live = InflightRequest(self._runner.services, admitted)
        outcome: InferenceResult | str | None = None
        self._pacer.add_live(1, started)
        try:
            outcome = result = await self._runner.run(live)
        except BatchyardError as error:
            # An input that may have ended a process would do so again, and be held against the candidate.
            if not live.items.has_lost_any:
                outcome = failure_code(error, has_streamed=admitted.chunks.has_started)
            raise
        finally:
            self._pacer.add_live(-1, now := time.monotonic())
            if is_probe and admitted.model.revision and _shares_pool(admitted):
                self._record_probe(admitted, admitted.model.revision)
            if is_drawn and not self._is_closed:
                self._offer(live, outcome, now - started)
            self._sender.wake()
        return await render(result)

    def close(self) -> None:
        """Drop the copies, and make no more of the live requests that are still in flight."""
        self._is_closed = True
        self.drop_copies()

    def drop_copies(self) -> bool:
        """Drop every copy, and free its memory at once. Return whether there were any."""
        dropped = [*self._waiting, *self._running]
        self._waiting, self._running = deque(), []
        for held in dropped:
            held.reservation.release()
            if held.run:
                held.run.inflight.give_up(Overloaded("live requests need the room"))
            else:
                self._evidence.count_dropped()
        return bool(dropped)

    async def send_group(self) -> None:
        """Run the oldest waiting copies, and charge the pacer for them."""
        if self._traffic.is_paused:
            self.drop_copies()
            return
        is_spare = self._pacer.has_spare_capacity(time.monotonic()) and bool(self._seconds_per_input)
        sizes = [len(held.copy.request.inputs) for held in self._waiting]
        latency = statistics.median_low(held.copy.serving_latency or math.inf for held in self._waiting)
        length = 1 if is_spare else pacing.group_length(sizes, self._seconds_per_input, latency)
        self._running = group = [self._waiting.popleft() for _ in range(length)]
        self._pacer.start_copies()
        costs = await asyncio.gather(*map(self._run_copy, group))
        self._running, seconds = [], sum(costs)
        self._pacer.end_copies(seconds, group[0].copy.serving_work if is_spare else 0, time.monotonic())
        self._seconds_per_input = seconds / sum(sizes[:length]) or math.inf
        if run := group[0].run:
            await self._pause_if_reloaded(run)

    def _offer(self, live: InflightRequest, outcome: InferenceResult | str | None, latency: float) -> None:
        copy = (
            copy_of(live, outcome, latency) if outcome and len(self._waiting) < MAX_WAITING_COPIES else None
        )
        if copy is None or self._budget.total + copy.nbytes > BUDGET_SHARE * self._budget.limit:
            self._evidence.count_dropped()
            return
        reservation = MemoryReservation(self._budget)
        reservation.assign_to(copy.model.name, priority=copy.options.priority)
        reservation.resize(copy.nbytes)
        self._waiting.append(_HeldCopy(copy, reservation))
        self._sender.enqueue(self)

    async def _run_copy(self, held: _HeldCopy) -> float:
        """Run a copy and count its outcome. Return the seconds of work that it cost."""
        copy, candidate, started = held.copy, held.copy.model.candidate, time.monotonic()
        assert candidate
        if held not in self._running:  # It was dropped, and counted, before its task began.
            return 0
        try:
            settings = self._runner.services.settings
            admitted = admit_own(copy.model, copy.request, copy.options, held.reservation, settings)
            held.run = CandidateRun(self._traffic, admitted, candidate)
            result = await held.run.answers(Deadline(copy.model.timeout))
            answered = time.monotonic()
            self._evidence.count_comparison(*await copy.compare(result))
        except BatchyardError as error:
            error.__traceback__ = None  # It refers to the request, which refers to the error.
            return self._count_failure(held, error, time.monotonic() - started)
        finally:
            held.reservation.release()
        self._count(copy, None, None if copy.serving_latency is None else answered - started)
        if not _shares_pool(admitted):
            self._record_probe(admitted, candidate.revision)
        return _cost(admitted.telemetry, copy) + time.monotonic() - answered

    def _count_failure(self, held: _HeldCopy, error: BatchyardError, elapsed: float) -> float:
        if held.run is None:
            self._evidence.count_dropped()
            return 0
        if fault := held.run.fault(error):
            self._count(held.copy, fault, None)
        else:
            self._evidence.count_dropped()
        if held.run.has_timed_out_running:
            return min(elapsed, MAX_TIMEOUT_COST_SECONDS)
        return _cost(held.run.inflight.admitted.telemetry, held.copy)

    def _count(self, copy: ShadowCopy, failure: str | None, latency: float | None) -> None:
        self._evidence.count_serving(copy.serving_failure, copy.serving_latency)
        self._evidence.count_candidate(failure, latency, has_serving_failed=bool(copy.serving_failure))

    def _record_probe(self, admitted: AdmittedRequest, revision: Revision) -> None:
        # The later items of a list wait for its earlier ones, which says nothing about the pool.
        if admitted.telemetry.timings and len(admitted.request.inputs) == 1:
            self._pacer.record_probe(pacing.longest_wait(admitted.telemetry.timings) - revision.max_wait)

    async def _pause_if_reloaded(self, run: CandidateRun) -> None:
        """Pause if the candidate keeps being evicted, and then make the most of its next load."""
        waited = pacing.longest_wait(run.inflight.admitted.telemetry.timings)
        if waited < RELOAD_WAIT_SECONDS:
            return
        assert run.inflight.candidate
        with contextlib.suppress(BrokerUnavailable):
            before = self._loads
            self._loads = await self._traffic.loader.count_loads(run.inflight.candidate.revision)
            if before is not None and self._loads > before:
                self.paused_until, self._seconds_per_input = time.monotonic() + pacing.reload_pause(waited), 0


def _shares_pool(admitted: AdmittedRequest) -> bool:
    candidate = admitted.model.candidate
    return candidate is not None and candidate.revision.pool == admitted.model.pool


def _cost(telemetry: RequestTelemetry, copy: ShadowCopy) -> float:
    return pacing.work_seconds(telemetry.timings, telemetry.work.device_seconds, len(copy.request.inputs))
