"""Runs the gateway's own requests on a candidate: its examples, and the copies of shadow mode."""

import time

from batchyard.gateway.budget import MemoryBudget, MemoryReservation
from batchyard.gateway.dispatch.chunks import ChunkBuffer
from batchyard.gateway.dispatch.inflight import DispatchServices, InflightRequest, queue_limit
from batchyard.gateway.models.tenants import NO_TENANT
from batchyard.gateway.requests import ANONYMOUS, InferenceRequest, InferenceResult, RequestOptions
from batchyard.gateway.telemetry.request import RequestTelemetry
from batchyard.messages import RolloutCandidate, ServedModel
from batchyard.policy.admission import AdmissionController, Applicant


class CandidateCaller:
    """Calls candidates on the gateway's own behalf, from its event loop.

    Such a request has no caller, no key and no quota. It has its own admission state, and it is left out of
    the model's statistics and metrics. Its inputs and answers count against the memory budget.
    """

    def __init__(self, dispatch: DispatchServices, budget: MemoryBudget) -> None:
        self._dispatch, self._budget = dispatch, budget
        self._inflight: set[InflightRequest] = set()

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
        settings, admission = self._dispatch.settings, AdmissionController()
        applicant = Applicant(len(request.inputs), options.priority)
        admission.check(applicant, queue_limit(model, settings), options.timeout_for(model), time.monotonic())
        reservation = MemoryReservation(self._budget)
        reservation.assign_to(model.name, priority=options.priority)
        inflight = InflightRequest(
            self._dispatch,
            request,
            model_name=model.name,
            model=model,
            caller=ANONYMOUS,
            tenant=NO_TENANT,
            options=options,
            admission=admission,
            chunks=ChunkBuffer(reservation, settings.max_body_bytes),
            telemetry=RequestTelemetry({}),
            candidate=candidate,
        )
        self._inflight.add(inflight)
        try:
            reservation.grow_to(request.nbytes)
            return await inflight.run(None)
        finally:
            self._inflight.remove(inflight)
            reservation.release()

    def on_registry_change(self) -> None:
        """Wake the requests, so that those whose candidate is gone end at once."""
        for inflight in self._inflight:
            inflight.wake()
