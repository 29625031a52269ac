"""Batchyard's own API, under `/models` and `/embed-*`. Hugging Face's `InferenceClient` speaks it too."""

from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute
from msgspec.structs import replace
from pydantic import BaseModel

from batchyard.errors import MalformedRequest
from batchyard.gateway.budget import ITEM_BYTES
from batchyard.gateway.http import openapi
from batchyard.gateway.http.call import HttpCall
from batchyard.gateway.http.headers import read_caller, read_options, read_query
from batchyard.gateway.http.openapi import keyed_route, load_route, model_route
from batchyard.gateway.http.responses import EventFormat
from batchyard.gateway.models.info import ModelInfo
from batchyard.gateway.parsing import bodies
from batchyard.gateway.requests import InferenceRequest
from batchyard.gateway.service import InferenceService
from batchyard.tasks import catalog

_EVENTS = EventFormat(lambda chunk: [chunk], error_prefix=b"event: error\n", end=b"event: end\n\n")


class ModelList(BaseModel):
    models: list[ModelInfo]


class Embedding(BaseModel):
    vector: list[float]


class PlainRoute(APIRoute):
    """A route whose function takes only the request and its path parameters, and returns a `Response`.

    It skips FastAPI's dependency injection and serialization, which such a function does not need.
    """

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        async def handle(request: Request) -> Response:
            response: Response = await self.endpoint(request=request, **request.path_params)
            return response

        return handle


async def run_model(service: InferenceService, name: str, request: Request) -> Response:
    """Answer `POST /models/NAME`, which is the gateway's main route."""
    with HttpCall(service, request, name) as call:
        call.query()
        await call.context.precheck()
        inference, wants_stream = await call.read(bodies.parse, is_opaque=bodies.is_media)
        if wants_stream:
            return await call.stream(inference, _EVENTS)
        result = await call.infer(inference)
        answers = [piece for reply in result.replies for piece in (b",", reply.answer)][1:]
        task = catalog.find(result.model.task)
        in_list = inference.is_list or (task is not None and task.answers_in_list)
        return call.respond([b"[", *answers, b"]"] if in_list else answers, result)


async def run_embed_text(service: InferenceService, request: Request) -> Response:
    with HttpCall(service, request) as call:
        query = call.query("text", "model")
        if "text" not in query:
            raise MalformedRequest("the query parameter 'text': Field required")
        if request.headers.get("content-length", "").strip("0"):
            raise _takes_no_body()
        await _choose_embedder(service, call, "text", query.get("model"))
        if await call.read(lambda body, *_: body):
            raise _takes_no_body()
        text = msgspec.Raw(msgspec.json.encode(query["text"]))
        return await _embed(call, InferenceRequest([text], False, {}, len(text) + ITEM_BYTES))


async def run_embed_image(service: InferenceService, request: Request) -> Response:
    with HttpCall(service, request) as call:
        await _choose_embedder(service, call, "image", call.query("model").get("model"))
        inference, _ = await call.read(bodies.parse, is_opaque=bodies.is_media)
        if inference.is_list or not isinstance(inference.inputs[0], bytes):
            raise MalformedRequest("send one image: with curl, write -F file=@PATH")
        return await _embed(call, inference)


async def _choose_embedder(service: InferenceService, call: HttpCall, kind: str, name: str | None) -> None:
    context = call.context
    context.model_name = name or ""  # If the choice fails, the error is counted under this name.
    context.model_name = await service.models.choose_embedder(kind, name, context.caller, context.options)
    await context.precheck()


async def _embed(call: HttpCall, inference: InferenceRequest) -> Response:
    result = await call.infer(replace(inference, parameters=inference.parameters | {"normalize": True}))
    return call.respond([b'{"vector":', result.replies[0].answer, b"}"], result)


def _takes_no_body() -> MalformedRequest:
    return MalformedRequest("this route takes no body: send JSON to /models/NAME")


async def _set_loaded(
    service: InferenceService, name: str, verb: str, request: Request
) -> Response | ModelInfo:
    read_query(request.scope["query_string"])
    if f"{name}/{verb}" in await service.registry.latest():  # A model's alias may end in /load or /unload.
        return await run_model(service, f"{name}/{verb}", request)
    caller, options = read_caller(request.headers.raw), read_options(request.headers.raw)
    return await service.loader.set_loaded(name, caller, options, load=verb == "load")


def add_routes(router: APIRouter, service: InferenceService) -> None:
    def plain_post(path: str, **options: Any) -> Callable[[Callable[..., Any]], None]:
        return partial(
            router.add_api_route, path, methods=["POST"], route_class_override=PlainRoute, **options
        )

    @router.post("/models/{name:path}/load", response_model=ModelInfo, **load_route())
    async def load(name: str, request: Request) -> Response | ModelInfo:
        """Load a model ahead of its requests, and answer when it is ready for them."""
        return await _set_loaded(service, name, "load", request)

    @router.post("/models/{name:path}/unload", response_model=ModelInfo, **load_route(409))
    async def unload(name: str, request: Request) -> Response | ModelInfo:
        """Evict a model once its running batches have ended. Its next request loads it again."""
        return await _set_loaded(service, name, "unload", request)

    any_body = openapi.JSON | openapi.MEDIA | openapi.UPLOADS

    @plain_post("/models/{name:path}", **openapi.streaming(model_route(any_body)))
    async def predict(name: str, request: Request) -> Response:
        """Run a model. A list of inputs gets a list of answers, in the same order."""
        return await run_model(service, name, request)

    @plain_post("/embed-text", response_model=Embedding, **model_route(None, text=True, model=False))
    async def embed_text(request: Request) -> Response:
        """Return a vector of unit length. `model` may be left out when only one model embeds text."""
        return await run_embed_text(service, request)

    one_image = openapi.ONE_UPLOAD | openapi.MEDIA

    @plain_post("/embed-image", response_model=Embedding, **model_route(one_image, model=False))
    async def embed_image(request: Request) -> Response:
        """Return a vector of unit length. `model` may be left out when only one model embeds images."""
        return await run_embed_image(service, request)

    @router.get("/models", **keyed_route())
    async def list_models(request: Request) -> ModelList:
        """List the models that the caller may use."""
        models = await service.models.usable_models(read_caller(request.headers.raw))
        return ModelList(models=await service.models.describe(models))

    @router.get("/models/{name:path}", **keyed_route(404))
    async def get_model(name: str, request: Request) -> ModelInfo:
        """Show a model's task, state and revision, and the progress of its update."""
        model = await service.models.find(name, read_caller(request.headers.raw), fresh=True)
        return (await service.models.describe([model]))[0]
