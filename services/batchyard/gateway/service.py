"""The inference service, through which every protocol runs a model.

A caller that has the whole request in hand makes one call:

    result = await service.infer("minilm", request, options, caller)

A caller that has yet to read its request, or that wants a stream, takes the same path in steps:

    with service.begin(caller, "minilm") as context:
        await context.precheck()  # This refuses early, before the body is read.
        result = await context.infer(request)

Either way the service checks the key, reserves memory, applies admission control and records the outcome, so
no route can forget one of them. Nothing here imports a web framework.
"""

import asyncio
import contextlib
import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping
from typing import Any, Self, TypeVar

from msgspec.structs import replace

from batchyard.broker.breaker_client import BreakerClient
from batchyard.broker.failover import FailoverDetector
from batchyard.broker.gateway_client import GatewayClient
from batchyard.broker.rollout_client import RolloutClient
from batchyard.errors import BatchyardError
from batchyard.gateway.allocator import HeapTrimmer
from batchyard.gateway.budget import MemoryBudget, MemoryReservation
from batchyard.gateway.dispatch.admitted import AdmittedRequest
from batchyard.gateway.dispatch.breakers import CircuitBreakers
from batchyard.gateway.dispatch.chunks import ChunkBuffer, StreamBuffer
from batchyard.gateway.dispatch.dispatcher import Dispatcher
from batchyard.gateway.dispatch.inflight import DispatchServices, InflightRequest, queue_limit
from batchyard.gateway.dispatch.runner import RequestRunner
from batchyard.gateway.models.keys import GlobalKeys
from batchyard.gateway.models.loading import LoadController
from batchyard.gateway.models.progress import ProgressReader
from batchyard.gateway.models.registry_cache import RegistryCache
from batchyard.gateway.models.resolver import ModelResolver
from batchyard.gateway.models.tenants import NO_TENANT
from batchyard.gateway.requests import (
    ANONYMOUS,
    DEFAULT_OPTIONS,
    Caller,
    Deadline,
    InferenceRequest,
    InferenceResult,
    Render,
    RequestOptions,
)
from batchyard.gateway.rollouts.candidate_calls import CandidateCaller
from batchyard.gateway.rollouts.examples import ExampleRunner
from batchyard.gateway.rollouts.examples_calls import ExampleCaller, services_for_examples
from batchyard.gateway.rollouts.traffic import RolloutTraffic, gets_traffic
from batchyard.gateway.streams import InferenceStream
from batchyard.gateway.telemetry.request import RequestRecorder, RequestTelemetry
from batchyard.gateway.telemetry.stats import RequestStatsCollector
from batchyard.gateway.telemetry.status import StatusReader
from batchyard.gateway.telemetry.upkeep import TelemetryUpkeep
from batchyard.messages import TENSOR, ServedModel
from batchyard.policy.admission import AdmissionController, Applicant
from batchyard.policy.blocks import BlockPlanner
from batchyard.registry.naming import RegistrySnapshot
from batchyard.settings import Settings
from batchyard.telemetry import tracing

log = logging.getLogger(__name__)

T = TypeVar("T")

BackgroundLoops = Mapping[str, Callable[[], Coroutine[Any, Any, None]]]
"""Functions that run forever, by a name that completes the sentence "the gateway has stopped …"."""


class InferenceService:
    """Runs models for callers, and owns the state that their requests share.

    There is one service in a gateway process. It must be called from the event loop on which `running` was
    entered. A request that it admits is answered, fails, or times out, and in each case its items are
    withdrawn from the stages, its memory is released, and it is counted exactly once.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._broker, self._keys = GatewayClient(*settings.redis), GlobalKeys(settings)
        self.registry = RegistryCache(self._broker, on_change=self._on_registry_change)
        self._evidence = RolloutClient(self._broker.connections)
        progress = ProgressReader(self._evidence)
        self.models = ModelResolver(self._broker, self.registry, self._keys, progress)
        self.loader = LoadController(self._broker, self.models)
        self._trimmer = HeapTrimmer()
        budget_bytes = max(settings.max_queued_bytes, settings.max_body_bytes)
        self.budget = MemoryBudget(budget_bytes, self._trimmer.record_release)

        self._stats, self._tracer = RequestStatsCollector(self._broker), tracing.start("gateway")
        self.recorder = RequestRecorder(self.registry, self._stats, self._tracer)
        self.status = StatusReader(settings, self._broker, self.registry, self._stats, self.budget, progress)

        self._breakers = CircuitBreakers(BreakerClient(self._broker.connections), self.registry)
        self._dispatcher = Dispatcher(self._broker, self._breakers.on_fatal_call)
        self._dispatch = DispatchServices(
            settings, self._broker, self._dispatcher, self.registry, self.models, defaultdict(BlockPlanner)
        )
        self._runner = RequestRunner(self._dispatch, self._breakers)
        for_examples = services_for_examples(self._dispatch, self._keys, progress)
        example_caller = CandidateCaller(for_examples, self._runner, self.budget)
        self._examples = ExampleRunner(
            self.registry, self._evidence, ExampleCaller(example_caller, self._broker, settings)
        )
        self._traffic = RolloutTraffic(
            self._runner, self.loader, self.budget, self._evidence, self._stats.metrics.rollouts
        )
        self._admission: dict[str, AdmissionController] = defaultdict(AdmissionController)
        self._loops: list[asyncio.Task[None]] = []

    async def infer(
        self,
        model_name: str,
        request: InferenceRequest,
        options: RequestOptions = DEFAULT_OPTIONS,
        caller: Caller = ANONYMOUS,
    ) -> InferenceResult:
        """Run a model, or raise a `BatchyardError`. Cancelling the call withdraws the request."""
        with self.begin(caller, model_name) as context:
            context.options = options
            return await context.infer(request)

    def begin(
        self, caller: Caller, model_name: str = "", telemetry: RequestTelemetry | None = None
    ) -> "RequestContext":
        """Start a request whose inputs have not been read yet. Its model can be named later."""
        return RequestContext(self, caller, model_name, telemetry or RequestTelemetry({}))

    @contextlib.asynccontextmanager
    async def running(self, extra_loops: BackgroundLoops | None = None) -> AsyncIterator[Self]:
        """Run the background loops that requests depend on, and close the connections afterwards."""
        loops: BackgroundLoops = {
            "following the registry": self.registry.run,
            "dispatching items": self._dispatcher.run,
            "following the circuit breakers": self._breakers.run,
            "running the examples of updates": self._examples.run,
            "watching its keys": self._keys.run,
            "counting its requests": self._stats.run,
            "recording the evidence of rollouts": self._traffic.run,
            "dropping old metrics": TelemetryUpkeep(self.registry, self._keys, self._stats).run,
            "returning freed memory": self._trimmer.run,
            **(extra_loops or {}),
        }
        self._loops = [asyncio.create_task(loop(), name=name) for name, loop in loops.items()]
        for task in self._loops:
            task.add_done_callback(_log_stopped_loop)
        (detector := FailoverDetector(self._broker.connections)).start()
        try:
            yield self
        finally:
            detector.stop()
            for task in self._loops:
                task.cancel()
            await self._traffic.close()
            await self._breakers.close()
            await self._evidence.close()
            await self._broker.close()
            if self._tracer:
                self._tracer.close()

    @property
    def redis_warning(self) -> str | None:
        """What may go wrong with the Redis that is in use, or None if nothing is known to."""
        return self._broker.connections.server.warning

    def stopped_loops(self) -> list[str]:
        """Return the names of the background loops that have ended. Only a restart brings one back."""
        return [task.get_name() for task in self._loops if task.done()]

    async def _precheck(self, context: "RequestContext") -> ServedModel:
        model = await self._authorize(context)
        self._breakers.check(model, context.tenant.name)
        self._admit(model, 1, context)
        return model

    async def _run(
        self, context: "RequestContext", request: InferenceRequest, chunks: ChunkBuffer, render: Render[T]
    ) -> T:
        """Authorize a request, reserve its memory, admit it, and run it. Every inference comes this way."""
        model = await self._authorize(context)
        context.reservation.grow_to(request.nbytes + context.overhead_bytes)
        admission = self._admit(model, len(request.inputs), context)
        admitted = AdmittedRequest(
            request,
            context.model_name,
            model,
            context.caller,
            context.tenant,
            context.options,
            admission,
            chunks,
            context.telemetry,
            context.disconnected,
        )
        if model.candidate and gets_traffic(model) and request.inputs and not request.is_inspection:
            return await self._traffic.answer(admitted, render)
        return await render(await self._runner.run(InflightRequest(self._dispatch, admitted)))

    async def _authorize(self, context: "RequestContext") -> ServedModel:
        model = await self.models.find(context.model_name, context.caller, context.options)
        context.tenant = self.models.tenant(model, context.caller)
        context.options = context.tenant.cap_priority(context.options)
        context.telemetry.key_name = context.tenant.name
        context.reservation.assign_to(model.name, context.tenant.name, context.options.priority)
        return model

    def _admit(self, model: ServedModel, count: int, context: "RequestContext") -> AdmissionController:
        """Raise if the model has no room for `count` more items, or could not answer them in time."""
        admission, limit = self._admission[model.name], queue_limit(model, self.settings)
        options, tenant = context.options, context.tenant
        applicant = Applicant(count, options.priority, tenant.name, tenant.quota)
        admission.check(applicant, limit, options.timeout_for(model), time.monotonic())
        return admission

    def _on_registry_change(self, registry: RegistrySnapshot) -> None:
        """Forget the models that were removed, and wake their requests, which then fail."""
        self._examples.on_registry_change()
        for name in [name for name in self._admission if name not in registry]:
            del self._admission[name]
        self._runner.on_registry_change(registry)
        self._traffic.on_registry_change(registry)


class RequestContext:
    """One request, from before its body is read until its answer has been delivered.

    A protocol fills in `model_name` and `options` as it learns them, and then calls `infer` or `stream`. The
    prechecks only refuse a request sooner: `infer` and `stream` make every check again. The context must be
    closed, which releases the request's memory and records its outcome.
    """

    def __init__(
        self, service: InferenceService, caller: Caller, model_name: str, telemetry: RequestTelemetry
    ) -> None:
        self._service, self.caller, self.telemetry = service, caller, telemetry
        self.model_name = model_name
        """The name or alias as the caller wrote it, or "" while it is not known."""
        self.options = DEFAULT_OPTIONS
        self.tenant = NO_TENANT
        """This is set once the caller has been authorized."""
        self.reservation = MemoryReservation(service.budget)
        self.overhead_bytes = 0
        """The memory that the protocol keeps while the request runs, such as its headers."""
        self.disconnected: asyncio.Future[Any] | None = None
        """A future that is done when the caller has left. A protocol may cancel its call instead."""
        self._streaming: asyncio.Task[InferenceResult] | None = None
        self._is_closed = False
        service.recorder.start(telemetry)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.close(error)

    async def precheck(self) -> ServedModel:
        """Refuse the request now if it would be refused whatever its inputs are. Return its model."""
        return await self._service._precheck(self)

    async def precheck_resolved(self) -> ServedModel:
        """Precheck, and wait until the model has a revision, for a protocol that must know its task.

        The wait is taken off the request's timeout.
        """
        model = await self.precheck()
        if model.revision is None:
            finding = self._service.models.find_resolved(self.model_name, self.caller, self.options)
            return await self.charge_wait(model, finding)
        return model

    async def takes_whole_tensors(self, model: ServedModel) -> bool:
        """Ask whether tensors must not be split into rows. Any wait for a load is taken off the timeout."""
        if model.task != TENSOR:
            return False
        asking = self._service.loader.takes_whole_tensors(model, self.caller, self.options)
        return await self.charge_wait(model, asking)

    async def charge_wait(self, model: ServedModel, step: Awaitable[T]) -> T:
        """Await a step that comes before the inference, and take its time off the request's timeout."""
        deadline = Deadline(self.options.timeout_for(model))
        result = await step
        self.options = replace(self.options, timeout=round(max(deadline.remaining(), 0.01), 2))
        return result

    async def infer(self, request: InferenceRequest) -> InferenceResult:
        """Run the model. The chunks of a streaming model are returned together, as a JSON list."""
        return await self.answer(request, _unchanged)

    async def answer(self, request: InferenceRequest, render: Render[T]) -> T:
        """Run the model as `infer` does, and return what `render` makes of its answers.

        If a canary's answers cannot be rendered, `render` is called again with the serving revision's.
        """
        chunks = ChunkBuffer(self.reservation, self._service.settings.max_body_bytes)
        return await self._service._run(self, request, chunks, render)

    async def stream(self, request: InferenceRequest) -> InferenceStream:
        """Run the model on one input, and return as soon as there is a first chunk.

        An error before that chunk is raised here, so that the protocol can still choose its status.
        """
        chunks = StreamBuffer(self.reservation, self._service.settings.max_body_bytes)
        self._streaming = task = asyncio.create_task(self._service._run(self, request, chunks, _unchanged))
        task.add_done_callback(lambda _: chunks.changed.set())
        await chunks.changed.wait()
        self.telemetry.mark_answer_started()
        if not chunks.has_started:
            return InferenceStream(chunks, task, task.result().truncated)
        self.telemetry.timings = chunks.first_timings
        return InferenceStream(chunks, task, [])

    def close(self, error: BaseException | None = None) -> None:
        """End the request, with the error that its caller got, if any. Only the first call counts."""
        if self._is_closed:
            return
        self._is_closed = True
        if self._streaming and self._streaming.cancel():
            # Chunks can arrive, and reserve memory, until the task has handled its cancellation.
            self._streaming.add_done_callback(lambda _: self.reservation.release())
        else:
            self.reservation.release()
        self._service.recorder.finish(self.telemetry, self.model_name, error)
        if isinstance(error, BatchyardError):
            # The traceback's frames hold the body, and a reference cycle could keep them until a collection.
            error.__traceback__ = error.__context__ = None


async def _unchanged(result: InferenceResult) -> InferenceResult:
    return result


def _log_stopped_loop(task: asyncio.Task[None]) -> None:
    if not task.cancelled():
        log.error("the gateway has stopped %s", task.get_name(), exc_info=task.exception())
