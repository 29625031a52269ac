"""The routes of the Open Inference Protocol. Wherever one takes `NAME`, it also takes `NAME/versions/1`."""

from functools import partial
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response

from batchyard.errors import LoadError
from batchyard.gateway.budget import MemoryReservation
from batchyard.gateway.calls import offload
from batchyard.gateway.http import openapi
from batchyard.gateway.http.call import HttpCall
from batchyard.gateway.http.headers import read_caller, read_options, read_query
from batchyard.gateway.http.openapi import keyed_route, load_route, model_route, open_route
from batchyard.gateway.http.responses import EventFormat
from batchyard.gateway.http.uploads import read_body
from batchyard.gateway.parsing import bodies
from batchyard.gateway.protocols.oip import generation, inference, metadata, outputs, tensors
from batchyard.gateway.protocols.oip.repository import ModelRepository, check_load_parameters, without_version
from batchyard.gateway.requests import InferenceRequest, InferenceResult
from batchyard.gateway.service import InferenceService
from batchyard.settings import Settings

_EXAMPLE = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [0.5, 1]}]}


class RepositoryRequest(msgspec.Struct, forbid_unknown_fields=True):
    ready: bool = False
    parameters: dict[str, Any] | None = None


_repository_requests = msgspec.json.Decoder(RepositoryRequest)


def routes(service: InferenceService) -> APIRouter:
    router = APIRouter(prefix="/v2", tags=["Open Inference Protocol"])
    _add_inference_routes(router, service)
    _add_metadata_routes(router, service)
    _add_repository_routes(router, service)
    return router


def _add_inference_routes(router: APIRouter, service: InferenceService) -> None:
    settings = service.settings

    async def precheck(call: HttpCall) -> None:
        call.query()
        await inference.precheck(call)

    infer_route = model_route(openapi.json_body(tensors.InferRequest, _EXAMPLE) | openapi.MEDIA)
    infer_route["responses"][200]["content"] = openapi.MEDIA

    @router.post("/models/{name:path}/infer", **infer_route)
    async def infer(name: str, request: Request) -> Response:
        """Run a model on tensors. The first dimension of each tensor counts items."""
        with HttpCall(service, request, name) as call:
            await precheck(call)
            body = await call.read(partial(tensors.read, request.headers.get(tensors.HEADER)))
            model = await inference.resolve(call, body.parameters)

            async def write(result: InferenceResult, response: outputs.TensorResponse) -> Response:
                encoded = outputs.choose_encodings(body, response, settings)
                common = inference.common_fields(call, body.id) | outputs.parameters_field(
                    response.parameters
                )
                json = await call.render(result, outputs.write_json(encoded, common))
                content, headers = outputs.add_binary(encoded, json)
                return call.respond(content, result, headers)

            return await inference.infer(call, model, body, write)

    async def read_prompt(call: HttpCall) -> tuple[InferenceRequest, dict[str, Any]]:
        await precheck(call)
        prompt = await call.read(generation.read)
        is_raw = (await inference.resolve(call, prompt.parameters)).is_raw
        translated = await call.translate(lambda: generation.to_request(prompt, is_raw, settings))
        return translated, inference.common_fields(call, prompt.id)

    @router.post("/models/{name:path}/generate", **model_route(generation.BODY))
    async def generate(name: str, request: Request) -> Response:
        """Run a model on a text, and return all the text that it generates."""
        with HttpCall(service, request, name) as call:
            prompt, common = await read_prompt(call)

            async def respond(result: InferenceResult) -> Response:
                content = await call.render(result, generation.write_whole(common, *result.replies))
                return call.respond(content, result)

            return await call.answer(prompt, respond)

    @router.post("/models/{name:path}/generate_stream", **openapi.streaming(model_route(generation.BODY)))
    async def generate_stream(name: str, request: Request) -> Response:
        """Stream the generated text as server-sent events. A late failure is an event with `error`."""
        with HttpCall(service, request, name) as call:
            prompt, common = await read_prompt(call)
            return await call.stream(prompt, EventFormat(partial(generation.write_chunk, common)))


def _add_metadata_routes(router: APIRouter, service: InferenceService) -> None:
    @router.get("/", include_in_schema=False)
    @router.get("", **open_route())
    async def server() -> dict[str, Any]:
        return metadata.server()

    @router.get("/health/live", **open_route())
    async def live() -> dict[str, bool]:
        return {"live": True}

    @router.get(
        "/health/ready", **open_route(503, meaning_of_503="The list of models cannot be read from Redis")
    )
    async def ready() -> dict[str, bool]:
        await service.registry.require_readable()
        return {"live": True, "ready": True}

    @router.get("/models/{name:path}/ready", **keyed_route(404))
    async def model_ready(name: str, request: Request) -> dict[str, Any]:
        """Report whether a model takes requests. One that is loaded on demand does, even while it is cold."""
        name = without_version(name, service)
        if reason := await ModelRepository(service, read_caller(request.headers.raw)).why_not_ready(name):
            raise LoadError(reason)
        return {"name": name, "ready": True}

    @router.get("/models/{name:path}/config", **keyed_route(404, 504))
    async def model_configuration(name: str, request: Request) -> dict[str, Any]:
        return await _repository(service, request).configuration(without_version(name, service))

    @router.get("/models/{name:path}", **keyed_route(404, 504))
    async def model_metadata(name: str, request: Request) -> dict[str, Any]:
        """Describe a model's tensors. A custom model or a file is loaded first, to learn them."""
        return await _repository(service, request).describe(without_version(name, service))


def _add_repository_routes(router: APIRouter, service: InferenceService) -> None:
    async def read(request: Request) -> tuple[RepositoryRequest, ModelRepository]:
        """Read the body within the memory budget. These routes run no model, so they are not counted."""
        read_query(request.scope["query_string"])
        repository = _repository(service, request)
        await service.models.require_any_key(repository.caller)
        reservation, content_type = MemoryReservation(service.budget), request.headers.get("content-type", "")
        try:
            body = await read_body(request, reservation, service.settings)
            parsed = await offload(len(body), _parse_repository_request, body, content_type, service.settings)
        finally:
            reservation.release()
        return parsed, repository

    async def set_loaded(name: str, request: Request, *, load: bool) -> dict[str, Any]:
        _, repository = await read(request)
        return await repository.set_loaded(without_version(name, service), load=load)

    @router.post("/repository/index", **keyed_route(413, 415))
    async def index(request: Request) -> list[dict[str, Any]]:
        """List the models. With `{"ready": true}`, list only those that are loaded."""
        body, repository = await read(request)
        return await repository.index(only_loaded=body.ready)

    @router.post("/repository/models/{name:path}/load", **load_route(413, 415))
    async def load_from_repository(name: str, request: Request) -> dict[str, Any]:
        return await set_loaded(name, request, load=True)

    @router.post("/repository/models/{name:path}/unload", **load_route(409, 413, 415))
    async def unload_to_repository(name: str, request: Request) -> dict[str, Any]:
        return await set_loaded(name, request, load=False)


def _parse_repository_request(body: bytes, content_type: str, settings: Settings) -> RepositoryRequest:
    parsed = bodies.parse_json(body or b"{}", content_type, _repository_requests, "send {}", settings)
    check_load_parameters(parsed.parameters or ())
    return parsed


def _repository(service: InferenceService, request: Request) -> ModelRepository:
    return ModelRepository(service, read_caller(request.headers.raw), read_options(request.headers.raw))
