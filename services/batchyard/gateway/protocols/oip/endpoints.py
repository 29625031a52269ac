"""The routes of the Open Inference Protocol. Wherever one takes `NAME`, it also takes `NAME/versions/1`."""

import importlib.metadata
from functools import partial
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response
from msgspec.structs import replace

from batchyard.errors import LoadError, MalformedRequest, UnknownModel
from batchyard.gateway.budget import MemoryReservation
from batchyard.gateway.http import openapi
from batchyard.gateway.http.call import HttpCall, offload
from batchyard.gateway.http.headers import read_caller, read_options, read_query
from batchyard.gateway.http.openapi import keyed_route, load_route, model_route, open_route
from batchyard.gateway.http.responses import EventFormat
from batchyard.gateway.http.uploads import read_body
from batchyard.gateway.parsing import bodies
from batchyard.gateway.protocols.oip import generation, metadata, outputs, rows, tensors
from batchyard.gateway.requests import Caller, InferenceRequest, InferenceResult, RequestOptions
from batchyard.gateway.service import InferenceService
from batchyard.messages import Priority, ServedModel, Signature
from batchyard.settings import Settings

_EXTENSIONS = ["binary_tensor_data", "generate", "model_configuration", "model_repository", "parameters"]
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
        call.context.model_name = _without_version(call.context.model_name, service)
        await call.context.precheck()

    infer_route = model_route(openapi.json_body(tensors.InferRequest, _EXAMPLE) | openapi.MEDIA)
    infer_route["responses"][200]["content"] = openapi.MEDIA

    @router.post("/models/{name:path}/infer", **infer_route)
    async def infer(name: str, request: Request) -> Response:
        """Run a model on tensors. The first dimension of each tensor counts items."""
        with HttpCall(service, request, name) as call:
            await precheck(call)
            body = await call.read(partial(tensors.read, request.headers.get(tensors.HEADER)))
            call.context.options = _take_options(call.context.options, body.parameters)
            model = await call.context.precheck_resolved()
            body = rows.for_model(body, model, await call.context.takes_whole_tensors(model))
            is_raw = model.is_raw
            inference = await call.translate(lambda: rows.split(body, is_raw, settings), rows.growth(body))

            async def respond(result: InferenceResult) -> Response:
                call.context.reservation.reserve_answers(await call.convert(result, outputs.stacking_bytes))
                stacked = await call.convert(result, lambda result: outputs.stack(body, result, is_raw))
                selected = outputs.select(body, stacked, settings)
                json = await call.render(result, outputs.write_json(selected, _common_fields(call, body.id)))
                content, headers = outputs.add_binary(selected, json)
                return call.respond(content, result, headers)

            return await call.answer(inference, respond)

    async def read_prompt(call: HttpCall) -> tuple[InferenceRequest, dict[str, Any]]:
        await precheck(call)
        prompt = await call.read(generation.read)
        call.context.options = _take_options(call.context.options, prompt.parameters)
        is_raw = (await call.context.precheck_resolved()).is_raw
        inference = await call.translate(lambda: generation.to_request(prompt, is_raw, settings))
        return inference, _common_fields(call, prompt.id)

    @router.post("/models/{name:path}/generate", **model_route(generation.BODY))
    async def generate(name: str, request: Request) -> Response:
        """Run a model on a text, and return all the text that it generates."""
        with HttpCall(service, request, name) as call:
            inference, common = await read_prompt(call)

            async def respond(result: InferenceResult) -> Response:
                content = await call.render(result, generation.write_whole(common, *result.replies))
                return call.respond(content, result)

            return await call.answer(inference, respond)

    @router.post("/models/{name:path}/generate_stream", **openapi.streaming(model_route(generation.BODY)))
    async def generate_stream(name: str, request: Request) -> Response:
        """Stream the generated text as server-sent events. A late failure is an event with `error`."""
        with HttpCall(service, request, name) as call:
            inference, common = await read_prompt(call)
            return await call.stream(inference, EventFormat(partial(generation.write_chunk, common)))


def _add_metadata_routes(router: APIRouter, service: InferenceService) -> None:
    async def find_with_signature(name: str, request: Request) -> tuple[ServedModel, Signature]:
        caller, options = read_caller(request.headers.raw), read_options(request.headers.raw)
        model = await service.models.find_resolved(name, caller, options)
        is_declared = model.is_custom or model.is_file
        declared = await service.loader.signature(name, caller, options) if is_declared else Signature()
        return model, metadata.public_signature(model, declared)

    @router.get("/", include_in_schema=False)
    @router.get("", **open_route())
    async def server() -> dict[str, Any]:
        return {
            "name": "batchyard",
            "version": importlib.metadata.version("batchyard"),
            "extensions": _EXTENSIONS,
        }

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
        name = _without_version(name, service)
        model = await service.models.find(name, read_caller(request.headers.raw), fresh=True)
        if reason := metadata.why_not_ready(model, *await service.models.describe([model])):
            raise LoadError(reason)
        return {"name": name, "ready": True}

    @router.get("/models/{name:path}/config", **keyed_route(404, 504))
    async def model_configuration(name: str, request: Request) -> dict[str, Any]:
        name = _without_version(name, service)
        model, signature = await find_with_signature(name, request)
        assert model.revision
        return metadata.configuration(name, model.revision.max_batch, signature)

    @router.get("/models/{name:path}", **keyed_route(404, 504))
    async def model_metadata(name: str, request: Request) -> dict[str, Any]:
        """Describe a model's tensors. A custom model or a file is loaded first, to learn them."""
        name = _without_version(name, service)
        _, signature = await find_with_signature(name, request)
        return metadata.describe(name, signature)


def _add_repository_routes(router: APIRouter, service: InferenceService) -> None:
    async def read(request: Request) -> tuple[RepositoryRequest, Caller, RequestOptions]:
        """Read the body within the memory budget. These routes run no model, so they are not counted."""
        read_query(request.scope["query_string"])
        caller, options = read_caller(request.headers.raw), read_options(request.headers.raw)
        await service.models.require_any_key(caller)
        reservation, content_type = MemoryReservation(service.budget), request.headers.get("content-type", "")
        try:
            body = await read_body(request, reservation, service.settings)
            parsed = await offload(len(body), _parse_repository_request, body, content_type, service.settings)
        finally:
            reservation.release()
        return parsed, caller, options

    async def set_loaded(name: str, request: Request, *, load: bool) -> dict[str, Any]:
        _, caller, options = await read(request)
        info = await service.loader.set_loaded(_without_version(name, service), caller, options, load=load)
        return metadata.index_entry(info)

    @router.post("/repository/index", **keyed_route(413, 415))
    async def index(request: Request) -> list[dict[str, Any]]:
        """List the models. With `{"ready": true}`, list only those that are loaded."""
        body, caller, _ = await read(request)
        infos = await service.models.describe(await service.models.usable_models(caller))
        return [metadata.index_entry(each) for each in infos if each.state == "loaded" or not body.ready]

    @router.post("/repository/models/{name:path}/load", **load_route(413, 415))
    async def load_from_repository(name: str, request: Request) -> dict[str, Any]:
        return await set_loaded(name, request, load=True)

    @router.post("/repository/models/{name:path}/unload", **load_route(409, 413, 415))
    async def unload_to_repository(name: str, request: Request) -> dict[str, Any]:
        return await set_loaded(name, request, load=False)


def _parse_repository_request(body: bytes, content_type: str, settings: Settings) -> RepositoryRequest:
    parsed = bodies.parse_json(body or b"{}", content_type, _repository_requests, "send {}", settings)
    if given := (parsed.parameters or {}).keys() - {"unload_dependents"}:
        raise MalformedRequest(
            f"the parameter {min(given)[:80]!r} is not supported: a model's resource declares it"
        )
    return parsed


def _without_version(path: str, service: InferenceService) -> str:
    """Return the name in `NAME/versions/1`, unless the whole path is a model's alias."""
    name, separator, version = path.rpartition("/versions/")
    if not separator or (service.registry.snapshot and path in service.registry.snapshot):
        return path
    if version != metadata.VERSION:
        raise UnknownModel(f"there is no version {version[:80]!r}: every model has only {metadata.VERSION}")
    return name


def _common_fields(call: HttpCall, request_id: object) -> dict[str, Any]:
    """Return the fields that every answer and every event has."""
    fields = {"model_name": call.context.model_name, "model_version": metadata.VERSION}
    return fields | ({} if request_id is None else {"id": request_id})


def _take_options(options: RequestOptions, parameters: dict[str, Any]) -> RequestOptions:
    """Remove Triton's `priority` and `timeout` from `parameters`, and apply them. Zero means not set."""
    priority, microseconds = (parameters.pop(name, 0) for name in ("priority", "timeout"))
    if not all(type(each) is int and 0 <= each < 2**64 for each in (priority, microseconds)):
        raise MalformedRequest(
            "the parameters 'priority' and 'timeout' (in microseconds) must be whole numbers"
        )
    if priority:
        options = replace(options, priority=Priority(min(priority - 1, Priority.LOW)))
    return replace(options, timeout=min(options.timeout, microseconds / 1e6)) if microseconds else options
