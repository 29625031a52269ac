"""Answers the unary calls of the Open Inference Protocol."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from batchyard.errors import MalformedRequest, UnknownModel
from batchyard.gateway.grpc.call import GrpcCall
from batchyard.gateway.grpc.health import HealthService
from batchyard.gateway.grpc.messages import Message, message_class
from batchyard.gateway.grpc.rpc import Handler, Rpc
from batchyard.gateway.grpc.uploads import UploadLimiter
from batchyard.gateway.http.headers import truncation_header
from batchyard.gateway.protocols.oip import inference, metadata
from batchyard.gateway.protocols.oip.outputs import TensorResponse
from batchyard.gateway.protocols.oip.repository import ModelRepository, check_load_parameters, without_version
from batchyard.gateway.requests import InferenceResult
from batchyard.gateway.service import InferenceService

Fields = dict[str, Any]
"""The fields of a response, which have the names that they have in REST's JSON."""
Answer = Callable[[ModelRepository, Message], Awaitable[Fields]]


class UnaryMethods:
    """The handlers of all calls but `ModelStreamInfer`. Those that need a key check it before they read."""

    def __init__(self, service: InferenceService, health: HealthService) -> None:
        self._service, self._health = service, health
        limit = max(service.budget.limit // service.settings.max_body_bytes, 2)
        self._uploads = UploadLimiter(service, limit, service.budget)

    def handlers(self) -> dict[str, Handler]:
        keyed: dict[str, Answer] = {
            "ModelReady": _model_ready,
            "ModelMetadata": _model_metadata,
            "ModelConfig": _model_config,
            "RepositoryIndex": _index,
            "RepositoryModelLoad": partial(_set_loaded, load=True),
            "RepositoryModelUnload": partial(_set_loaded, load=False),
        }
        return {
            "ModelInfer": self._infer,
            # These three requests have no fields, so they are never read.
            "ServerLive": lambda rpc: _respond(rpc, "ServerLive", {"live": True}),
            "ServerMetadata": lambda rpc: _respond(rpc, "ServerMetadata", metadata.server()),
            "ServerReady": self._server_ready,
            **{name: partial(self._ask_repository, name, answer) for name, answer in keyed.items()},
        }

    async def _infer(self, rpc: Rpc) -> None:
        with GrpcCall(self._service, rpc, rpc.telemetry) as call:
            await self._service.models.require_any_key(rpc.caller)
            call.data = await self._uploads.receive(rpc)
            call.context.reservation.grow_to(len(call.data))
            encoded = await _run(call, rpc)
            call.hold_only(encoded)
            await rpc.write(encoded)

    async def _server_ready(self, rpc: Rpc) -> None:
        await _respond(rpc, "ServerReady", {"ready": await self._health.is_ready()})

    async def _ask_repository(self, method: str, answer: Answer, rpc: Rpc) -> None:
        await self._service.models.require_any_key(rpc.caller)
        request = await self._uploads.receive_small(rpc, message_class(f"{method}Request"))
        if getattr(request, "repository_name", ""):
            raise MalformedRequest("there is one repository, which has no name: leave repository_name empty")
        repository = ModelRepository(self._service, rpc.caller, rpc.options())
        await _respond(rpc, method, await answer(repository, request))


async def _run(call: GrpcCall, rpc: Rpc) -> bytes:
    async def encode(result: InferenceResult, response: TensorResponse) -> bytes:
        message = message_class("ModelInferResponse")()
        encoded = await call.encode(message, message, response)
        rpc.trailers = truncation_header(result.truncated)
        return encoded

    request = await call.read()
    return await inference.infer(call, await inference.resolve(call, request.parameters), request, encode)


async def _respond(rpc: Rpc, method: str, fields: Fields) -> None:
    await rpc.write(message_class(f"{method}Response")(**fields).SerializeToString())


def _model_name(repository: ModelRepository, request: Message) -> str:
    return without_version(request.name, repository.service, request.version)


async def _model_ready(repository: ModelRepository, request: Message) -> Fields:
    try:
        return {"ready": await repository.why_not_ready(_model_name(repository, request)) is None}
    except UnknownModel:  # Clients poll this while they wait for a model to appear.
        return {"ready": False}


async def _model_metadata(repository: ModelRepository, request: Message) -> Fields:
    return await repository.describe(_model_name(repository, request))


async def _model_config(repository: ModelRepository, request: Message) -> Fields:
    return {"config": await repository.configuration(_model_name(repository, request))}


async def _index(repository: ModelRepository, request: Message) -> Fields:
    return {"models": await repository.index(only_loaded=request.ready)}


async def _set_loaded(repository: ModelRepository, request: Message, *, load: bool) -> Fields:
    check_load_parameters(request.parameters)
    await repository.set_loaded(without_version(request.model_name, repository.service), load=load)
    return {}
