"""Adapts one `ModelInferRequest` to the inference service."""

import asyncio
from typing import Self

from batchyard.gateway.calls import ModelCall, offload
from batchyard.gateway.grpc import messages, tensors
from batchyard.gateway.grpc.messages import Message
from batchyard.gateway.grpc.rpc import Rpc
from batchyard.gateway.protocols.oip import inference
from batchyard.gateway.protocols.oip.outputs import TensorResponse
from batchyard.gateway.protocols.oip.tensors import MAX_ID_LENGTH, TensorRequest
from batchyard.gateway.service import InferenceService
from batchyard.gateway.telemetry.request import RequestTelemetry

_Request = messages.message_class("ModelInferRequest")


class GrpcCall(ModelCall):
    """One request, which is a whole unary call or one message of a stream.

    Leaving its `with` block closes the request's context, so the response must be sent inside the block.
    """

    def __init__(self, service: InferenceService, rpc: Rpc, telemetry: RequestTelemetry) -> None:
        context = service.begin(rpc.caller, "", telemetry)
        super().__init__(service, context, sum(map(len, rpc.headers.values())))
        context.disconnected, self._is_answered = rpc.cancelled, False
        self._rpc, self.data = rpc, b""
        """The encoded request. `read` drops it, so that the tensors are held only once."""
        self.id = ""
        """The id that the caller gave the request, once it has been parsed."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, asyncio.CancelledError):
            error = self._rpc.why_cancelled()
        # As over HTTP, a request that has been answered is a success, whether or not its caller stays.
        self.context.close(None if self._is_answered else error)

    async def read(self) -> TensorRequest:
        """Parse `data`. The request is prechecked as soon as its model is known."""
        context, settings, nbytes = self.context, self.service.settings, len(self.data)
        context.reservation.resize(nbytes)  # A stream checks for room later, when it knows the id.
        try:
            message = await offload(nbytes, messages.parse, _Request, self.data, settings)
        finally:
            self.data = b""
        context.model_name, self.id = message.model_name, message.id[:MAX_ID_LENGTH]
        context.options = self._rpc.options()
        await inference.precheck(self, message.model_version)
        context.reservation.resize(0)
        context.reservation.grow_to(nbytes)
        request = await offload(nbytes, tensors.read_request, message, settings)
        self._body_bytes = max(nbytes, sum(len(each.data) for each in request.tensors))
        return request

    async def encode(self, message: Message, infer_response: Message, response: TensorResponse) -> bytes:
        """Fill in `infer_response`, which is `message` or a field of it, and return the encoded message."""
        for name, value in inference.common_fields(self, self.id).items():
            setattr(infer_response, name, value)

        def serialize() -> bytes:
            tensors.write_response(infer_response, response)
            return bytes(message.SerializeToString())

        nbytes = sum(len(part) for each in response.outputs for part in each.parts)
        self.context.reservation.reserve_answers(nbytes)
        try:
            return await offload(nbytes, serialize)
        finally:
            self.context.reservation.release_answers(nbytes)

    def hold_only(self, encoded: bytes) -> None:
        """Count nothing but the response while it waits for its caller. gRPC keeps a copy of its own."""
        self._is_answered = True
        self.context.telemetry.mark_answer_started()
        self.context.reservation.resize(0)
        self.context.reservation.resize_answers(2 * len(encoded))
