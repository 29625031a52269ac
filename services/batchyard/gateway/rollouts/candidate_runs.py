"""Runs a live request, or its copy, on a candidate, and tells the candidate's faults from everything else."""

import asyncio
import math
import random
import time

from msgspec.structs import replace

from batchyard.errors import BatchyardError, CandidateGone, DeadlineExceeded, ItemLost, ModelError
from batchyard.gateway.dispatch.admitted import AdmittedRequest
from batchyard.gateway.dispatch.inflight import InflightRequest
from batchyard.gateway.dispatch.runner import RequestRunner
from batchyard.gateway.models.loading import LoadController
from batchyard.gateway.requests import Deadline, InferenceResult
from batchyard.gateway.rollouts.evidence import EvidenceCounter, failure_code
from batchyard.messages import TENSOR, FatalCall, RolloutCandidate
from batchyard.registry.promotion import MAX_CRASHES

CRASH_PAUSE_SECONDS = 30
"""How long a gateway waits for the rejection that its crashes call for. Redis may have lost their count."""


class InterfaceChanged(BatchyardError):
    """The candidate cannot take a request that was translated for the serving revision."""

    code = "interface_changed"


class CandidateTraffic:
    """What one gateway knows about the traffic that it sends to one candidate, in either mode."""

    def __init__(self, runner: RequestRunner, loader: LoadController, evidence: EvidenceCounter) -> None:
        self.runner, self.loader, self.evidence = runner, loader, evidence
        self.inflight: set[InflightRequest] = set()
        self._crashes, self._paused_until = 0, -math.inf

    @property
    def is_paused(self) -> bool:
        return time.monotonic() < self._paused_until

    def draws(self, admitted: AdmittedRequest) -> bool:
        """Decide at random whether a request is for the candidate. One that a breaker blocks never is."""
        model = admitted.model
        assert model.candidate
        return (
            100 * random.random() < model.candidate.policy.percent
            and not self.is_paused
            and not self.runner.breakers.blocks(model, admitted.tenant.name)
        )

    def record_crashes(self, count: int) -> None:
        """Stop the traffic if this gateway has now seen enough crashes to reject the candidate."""
        self._crashes += count
        if self._crashes >= MAX_CRASHES:
            self._paused_until = time.monotonic() + CRASH_PAUSE_SECONDS
            for inflight in self.inflight:
                inflight.give_up(CandidateGone("the candidate keeps crashing"))

    def excuse_crashes(self, count: int) -> None:
        self._crashes -= count


class CrashWatch:
    """Takes the supervisors' notices about one request. It outlives the request, since a hang is seen late.

    A death that need not be the call's fault, as when a neighbour was loading, counts only once it repeats.
    """

    def __init__(self, traffic: CandidateTraffic) -> None:
        self._traffic, self.deaths = traffic, 0
        self.inflight: InflightRequest | None = None
        self._held: int | None = None
        """The crashes that are kept out of the evidence until `settle`, or None if each counts at once."""

    def on_fatal_call(self, call: FatalCall) -> None:
        self.deaths += 1
        if call.is_certain or self.deaths > 1:
            if self.inflight:  # A replay would only stall the pool again.
                self.inflight.give_up(ModelError(f"the candidate ended its process: {call.why}"))
            count = MAX_CRASHES if call.is_hang else 1
            self._traffic.record_crashes(count)
            if self._held is None:
                self._traffic.evidence.count_crashes(count)
            else:
                self._held += count

    def hold(self) -> None:
        self._held = 0

    def settle(self, *, is_input_at_fault: bool) -> None:
        """Count the crashes since `hold`, unless their input has crashed the serving revision too."""
        held, self._held = self._held or 0, None
        if is_input_at_fault:
            self._traffic.excuse_crashes(held)
        else:
            self._traffic.evidence.count_crashes(held)


class CandidateRun:
    """One request on a candidate. `admitted` holds the request as the serving revision would get it."""

    def __init__(
        self, traffic: CandidateTraffic, admitted: AdmittedRequest, candidate: RolloutCandidate
    ) -> None:
        self._traffic, self._candidate, self.crashes = traffic, candidate, CrashWatch(traffic)
        if parameters_for := admitted.request.parameters_for:
            parameters = parameters_for(admitted.model.as_candidate())
            admitted = admitted._replace(request=replace(admitted.request, parameters=parameters))
        self.inflight = InflightRequest(traffic.runner.services, admitted, candidate)

    async def answers(self, deadline: Deadline) -> InferenceResult:
        """Return the candidate's answers, or raise. `deadline` limits any wait before they are asked for."""
        self.crashes.inflight = self.inflight
        self._traffic.inflight.add(self.inflight)
        try:
            await self._check_tensors(deadline)
            return await self._traffic.runner.run(self.inflight, self.crashes.on_fatal_call)
        finally:
            self._traffic.inflight.remove(self.inflight)
            self.crashes.inflight = None

    @property
    def has_timed_out_running(self) -> bool:
        """Whether a stage had the request when its time ran out. In a queue, it may wait for others."""
        where = self.inflight.admitted.telemetry.missed_at
        return where is not None and where.claimed

    def fault(self, error: BaseException) -> str | None:
        """Return the code with which the candidate failed, or None if the error was not its fault."""
        if isinstance(error, BatchyardError) and error.code == ItemLost.code and self.crashes.deaths:
            return ModelError.code
        if isinstance(error, DeadlineExceeded) and self.has_timed_out_running:
            return error.code
        return failure_code(error, has_streamed=self.inflight.admitted.chunks.has_started)

    async def _check_tensors(self, deadline: Deadline) -> None:
        """Raise unless both revisions take a request's tensors in the same way: whole, or split into rows."""
        admitted, loader = self.inflight.admitted, self._traffic.loader
        old, new = admitted.model.revision, self._candidate.revision
        if not (admitted.request.is_packed and old and old.is_file and old.task == TENSOR):
            return
        try:
            async with asyncio.timeout(deadline.remaining()):
                forms = [await loader.revision_takes_whole_tensors(each) for each in (old, new)]
        except TimeoutError:
            raise deadline.no_answer_error("the candidate was not loaded") from None
        if forms[0] != forms[1]:
            raise InterfaceChanged("only one of the two revisions splits tensors into rows")
