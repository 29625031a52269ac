"""Runs the gateway's own requests on a candidate: its examples, and the copies of shadow mode."""

import time

from batchyard.gateway.budget import MemoryBudget, MemoryReservation
from batchyard.gateway.dispatch.admitted import AdmittedRequest
from batchyard.gateway.dispatch.chunks import ChunkBuffer
from batchyard.gateway.dispatch.inflight import DispatchServices, InflightRequest, queue_limit
from batchyard.gateway.dispatch.runner import RequestRunner
from batchyard.gateway.models.tenants import NO_TENANT
from batchyard.gateway.requests import ANONYMOUS, InferenceRequest, InferenceResult, RequestOptions
from batchyard.gateway.telemetry.request import RequestTelemetry
from batchyard.messages import RolloutCandidate, ServedModel
from batchyard.policy.admission import AdmissionController, Applicant
from batchyard.settings import Settings


class CandidateCaller:
    """Calls candidates on the gateway's own behalf, from its event loop.

    Such a request has no caller, no key and no quota. It has its own admission state, and it is left out of
    the model's statistics, metrics and breakers. Its inputs and answers count against the memory budget.
    """

    def __init__(self, services: DispatchServices, runner: RequestRunner, budget: MemoryBudget) -> None:
        self._services, self._runner, self._budget = services, runner, budget

    async def call(
        self,
        model: ServedModel,
        candidate: RolloutCandidate,
        request: InferenceRequest,
        options: RequestOptions,
    ) -> InferenceResult:
        """Return the candidate's answers, or raise a `BatchyardError`. Cancelling withdraws the request.

        The error is `Overloaded` if there is no room, and `CandidateGone` once the candidate has been
        rejected or replaced. A stage's failure is a plain `BatchyardError`, which has that failure's `code`.
        """
        reservation = MemoryReservation(self._budget)
        reservation.assign_to(model.name, priority=options.priority)
        try:
            reservation.grow_to(request.nbytes)
            admitted = admit_own(model, request, options, reservation, self._services.settings)
            return await self._runner.run(InflightRequest(self._services, admitted, candidate))
        finally:
            reservation.release()


def admit_own(
    model: ServedModel,
    request: InferenceRequest,
    options: RequestOptions,
    reservation: MemoryReservation,
    settings: Settings,
) -> AdmittedRequest:
    """Admit a request of the gateway's own, or raise if it is longer than the model's queue."""
    admission, applicant = AdmissionController(), Applicant(len(request.inputs), options.priority)
    admission.check(applicant, queue_limit(model, settings), options.timeout_for(model), time.monotonic())
    chunks = ChunkBuffer(reservation, settings.max_body_bytes)
    return AdmittedRequest(
        request, model.name, model, ANONYMOUS, NO_TENANT, options, admission, chunks, RequestTelemetry({})
    )
