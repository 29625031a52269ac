"""Answers Triton's `ModelStreamInfer`, which carries many requests and the chunks of streaming models."""

import asyncio
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from batchyard.errors import BatchyardError
from batchyard.gateway.calls import offload
from batchyard.gateway.grpc import chunks, tensors
from batchyard.gateway.grpc.call import GrpcCall
from batchyard.gateway.grpc.messages import message_class
from batchyard.gateway.grpc.open_calls import OpenCallLimiter
from batchyard.gateway.grpc.rpc import GatewayStopping, Rpc, error_fields, error_text, report
from batchyard.gateway.http.headers import truncation_header
from batchyard.gateway.protocols.oip import inference
from batchyard.gateway.protocols.oip.outputs import Scalar, TensorResponse
from batchyard.gateway.protocols.oip.tensors import TensorRequest
from batchyard.gateway.requests import DEFAULT_OPTIONS, Deadline, InferenceResult
from batchyard.gateway.service import InferenceService
from batchyard.gateway.telemetry.request import RequestTelemetry
from batchyard.messages import ServedModel, Signature
from batchyard.telemetry import logs

MAX_STREAMS = 256
MAX_IN_FLIGHT = 64
"""A stream is not read while it has this many requests open, or as many bytes as one message may have."""
FINAL = "triton_final_response"
"""The parameter that says whether a response is its request's last."""
WANTS_EMPTY_FINAL = "triton_enable_empty_final_response"
"""The parameter that asks for one more response, with no outputs, after a streaming model's last chunk."""
ENDS_ON_ERROR = b"triton_grpc_error"
"""The metadata that makes the first failed request end the stream, with its status."""

_Response = message_class("ModelStreamInferResponse")


class StreamMethod:
    """The handler of `ModelStreamInfer`, which limits how many streams are open."""

    def __init__(self, service: InferenceService, draining: asyncio.Future[None]) -> None:
        self._service, self._draining = service, draining
        self._limiter = OpenCallLimiter(MAX_STREAMS, "streams")

    async def __call__(self, rpc: Rpc) -> None:
        with ExitStack() as held:
            try:
                await self._service.models.require_any_key(rpc.caller)
                held.enter_context(self._limiter.holding(rpc.caller))
            except BatchyardError as error:
                # No request of the stream will be read, so the refusal is counted as one.
                self._service.begin(rpc.caller, "", rpc.telemetry).close(error)
                raise
            await RequestStream(self._service, rpc, self._draining).run()


class RequestStream:
    """One stream. Each of its requests runs in a task of its own, and fails without ending the others.

    Answers and errors are sent in the order of their requests, because Triton's clients need not give ids. A
    streaming model's chunks are the exception: they are sent as they come, and hold up no other request.
    """

    def __init__(self, service: InferenceService, rpc: Rpc, draining: asyncio.Future[None]) -> None:
        self._service, self._rpc, self._draining = service, rpc, draining
        self._in_flight: dict[asyncio.Task[None], int] = {}
        """The task of each open request, and the size of its message."""
        self._unanswered: list[asyncio.Event] = []
        """An event for each request that later ones wait for, oldest first. It is set as it is removed."""
        self._writing = asyncio.Lock()
        self._signatures: dict[str | None, asyncio.Task[Signature]] = {}
        """The look-up of each revision's signature. Requests share it, so that only one polls for a load."""

    async def run(self) -> None:
        """Serve requests until the caller has no more. In a drain, only finish the open ones."""
        reading, has_more = None, True
        try:
            while (is_open := has_more and not self._draining.done()) or self._in_flight:
                if is_open and not reading and self._has_room():
                    reading = self._rpc.read()
                awaited: list[asyncio.Future[Any]] = [reading, self._draining] if is_open and reading else []
                await asyncio.wait([*awaited, *self._in_flight], return_when=asyncio.FIRST_COMPLETED)
                for task in [task for task in self._in_flight if task.done()]:
                    del self._in_flight[task]
                    task.result()
                if is_open and reading and reading.done():
                    has_more, reading = self._start(reading.result()), None
        finally:
            for each in (tasks := [*self._in_flight, *self._signatures.values()]):
                each.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        if has_more:
            raise GatewayStopping

    def _has_room(self) -> bool:
        nbytes = sum(self._in_flight.values())
        return len(self._in_flight) < MAX_IN_FLIGHT and nbytes < self._service.settings.max_body_bytes

    def _start(self, data: bytes | None) -> bool:
        """Start a request, or return False at the end of the caller's messages."""
        if data is not None:
            # The task takes the message out of a list, since an argument would stay in memory until it ends.
            self._in_flight[asyncio.create_task(self._serve([data]))] = len(data)
        return data is not None

    async def _serve(self, message: list[bytes]) -> None:
        self._unanswered.append(place := asyncio.Event())
        call = GrpcCall(self._service, self._rpc, RequestTelemetry(self._rpc.headers))
        logs.request_id.set(call.context.telemetry.request_id)
        try:
            with call:
                call.data = message.pop()
                if encoded := await self._run(call, place):
                    call.hold_only(encoded)
                    await self._write(encoded, place)
        except Exception as error:
            await self._write_error(call, report(error), place)
        finally:
            self._leave_order(place)

    async def _run(self, call: GrpcCall, place: asyncio.Event) -> bytes | None:
        """Run a request, and return its last response unless that has been sent."""
        request = await call.read()
        wants_empty_final = request.parameters.pop(WANTS_EMPTY_FINAL, False)
        model = await inference.resolve(call, request.parameters)
        signature = await self._signature(call, model)
        if not signature.streaming:
            return await inference.infer(call, model, request, partial(_encode_answer, call))
        self._leave_order(place)
        await self._write_chunks(call, model, signature, request)
        return await _encode(call, TensorResponse([]), {FINAL: True}) if wants_empty_final else None

    async def _signature(self, call: GrpcCall, model: ServedModel) -> Signature:
        """Return what a custom model declares. No other kind of model streams."""
        if not model.is_custom:
            return Signature()
        context, asking = call.context, self._signatures.get(model.revision_name)
        if asking is None or (asking.done() and asking.exception()):
            asking = asyncio.create_task(
                self._service.loader.cached_signature(model, context.caller, DEFAULT_OPTIONS)
            )
            self._signatures[model.revision_name] = asking
        if not asking.done():
            deadline = Deadline(context.options.timeout_for(model))
            await context.charge_wait(model, asyncio.wait([asking], timeout=deadline.seconds))
            if not asking.done():
                raise deadline.no_answer_error("the model was still being loaded")
        return asking.result()

    async def _write_chunks(
        self, call: GrpcCall, model: ServedModel, signature: Signature, request: TensorRequest
    ) -> None:
        settings, request = self._service.settings, await inference.fit(call, model, request)
        item = await call.translate(partial(chunks.to_input, request, model, settings))
        stream = await call.context.stream(item)
        while taken := await stream.read():
            for chunk in taken:
                response = await offload(
                    len(chunk), chunks.to_outputs, chunk, request, model, signature, settings
                )
                await self._write(await _encode(call, response, {FINAL: False}))

    async def _write_error(self, call: GrpcCall, error: BatchyardError, place: asyncio.Event) -> None:
        if self._rpc.headers.get(ENDS_ON_ERROR) == b"true":
            await self._wait_for_turn(place)
            raise error
        message = _Response(error_message=error_text(error), infer_response={"id": call.id})
        tensors.write_parameters(
            message.infer_response, {FINAL: True, **error_fields(error), **_revision(call)}
        )
        await self._write(message.SerializeToString(), place)

    async def _write(self, encoded: bytes, place: asyncio.Event | None = None) -> None:
        await self._wait_for_turn(place)
        async with self._writing:
            await self._rpc.write(encoded)

    async def _wait_for_turn(self, place: asyncio.Event | None) -> None:
        while place in self._unanswered and (at := self._unanswered.index(place)):
            await self._unanswered[at - 1].wait()

    def _leave_order(self, place: asyncio.Event) -> None:
        if not place.is_set():
            self._unanswered.remove(place)
            place.set()


async def _encode_answer(call: GrpcCall, result: InferenceResult, response: TensorResponse) -> bytes:
    return await _encode(call, response, {FINAL: True, **truncation_header(result.truncated)})


async def _encode(call: GrpcCall, response: TensorResponse, parameters: Mapping[str, Scalar]) -> bytes:
    """Encode a response. What a unary call says in its metadata goes in the parameters."""
    message = _Response()
    tensors.write_parameters(message.infer_response, {**parameters, **_revision(call)})
    return await call.encode(message, message.infer_response, response)


def _revision(call: GrpcCall) -> dict[str, str]:
    """Return the parameter that names the revision, if the request was sent to one."""
    return {"batchyard-revision": name} if (name := call.context.telemetry.revision) else {}
