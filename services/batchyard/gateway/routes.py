"""The routes. Each is a thin translation onto the pipeline or the directory."""

import asyncio
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response
from pydantic import BaseModel

from batchyard.errors import MalformedRequest
from batchyard.gateway.bodies import read_call
from batchyard.gateway.directory import Directory, ModelInfo
from batchyard.gateway.orders import Orders
from batchyard.gateway.pipeline import Call, Pipeline
from batchyard.gateway.terms import Terms
from batchyard.settings import Settings


class ModelList(BaseModel):
    models: list[ModelInfo]


class Embedding(BaseModel):
    vector: list[float]


# Bodies are read by hand, since their content decides what they are. These describe them for /docs.
_FILE = {"type": "string", "format": "binary"}
_FORM = {"multipart/form-data": {"schema": {"type": "object", "properties": {"file": _FILE}}}}
_JSON = {"application/json": {"schema": {"type": "object"}, "example": {"inputs": "Hello", "parameters": {}}}}
_MEDIA = {"application/octet-stream": {"schema": _FILE}}


def _taking(content: dict[str, Any]) -> dict[str, Any]:
    return {"requestBody": {"required": True, "content": content}}


def _refuse_extras(request: Request, *query: str) -> None:
    """What would have no effect is refused, lest its sender think that it had."""
    for name in request.query_params:
        if name not in query:
            advice = f"this route takes {' and '.join(query)}" if query else 'put it in "parameters"'
            raise MalformedRequest(f"unknown query parameter {name[:80]!r}: {advice}")


def routes(settings: Settings, directory: Directory, pipeline: Pipeline, orders: Orders) -> APIRouter:
    router = APIRouter()

    async def answer(request: Request, name: str, call: Call, wrapper: bytes = b"%b") -> Response:
        terms = Terms.read(request.headers.raw)
        hang_up = asyncio.ensure_future(request.receive())  # the body has been read, so nothing else can come
        try:
            result = await pipeline.run(name, call, terms, hang_up)
        finally:
            hang_up.cancel()
        request.state.timings = result.timings
        return Response(wrapper % result.json, media_type="application/json")

    async def embed(request: Request, kind: str, model: str | None, call: Call) -> Response:
        call = Call(call.inputs, False, call.parameters | {"normalize": True})
        return await answer(
            request,
            await directory.embedder(kind, model, Terms.read(request.headers.raw)),
            call,
            b'{"vector":%b}',
        )

    async def order(request: Request, name: str, verb: str) -> Response | ModelInfo:
        _refuse_extras(request)
        if f"{name}/{verb}" in await directory.refresh():  # an alias may end in that word
            return await predict(f"{name}/{verb}", request)
        return await orders.carry_out(name, Terms.read(request.headers.raw), load=verb == "load")

    @router.post("/models/{name:path}/load", response_model=ModelInfo)
    async def load(name: str, request: Request) -> Response | ModelInfo:
        """Loads a model ahead of its requests, and answers when it is ready for them."""
        return await order(request, name, "load")

    @router.post("/models/{name:path}/unload", response_model=ModelInfo)
    async def unload(name: str, request: Request) -> Response | ModelInfo:
        """Evicts a model once its running batches have ended. Its next request loads it again."""
        return await order(request, name, "unload")

    @router.post("/models/{name:path}", openapi_extra=_taking(_JSON | _MEDIA | _FORM))
    async def predict(name: str, request: Request) -> Response:
        """Runs a model. A list of inputs gets a list of answers, in order."""
        _refuse_extras(request)
        return await answer(request, name, await read_call(request, settings))

    @router.get("/models")
    async def list_models() -> ModelList:
        return ModelList(models=await directory.describe((await directory.refresh()).models))

    @router.get("/models/{name:path}")
    async def get_model(name: str, request: Request) -> ModelInfo:
        model, _ = await directory.find(name, Terms.read(request.headers.raw), max_age=0)
        return (await directory.describe([model]))[0]

    @router.post("/embed-text", response_model=Embedding)
    async def embed_text(request: Request, text: str, model: str | None = None) -> Response:
        """A vector of unit length. `model` may be left out when only one model embeds text."""
        _refuse_extras(request, "text", "model")
        if await anext(request.stream()):
            raise MalformedRequest("this route takes no body: send JSON to /models/NAME")
        return await embed(request, "text", model, Call([msgspec.Raw(msgspec.json.encode(text))], False, {}))

    @router.post("/embed-image", response_model=Embedding, openapi_extra=_taking(_FORM | _MEDIA))
    async def embed_image(request: Request, model: str | None = None) -> Response:
        """A vector of unit length. `model` may be left out when only one model embeds images."""
        _refuse_extras(request, "model")
        call = await read_call(request, settings)
        if call.is_list or not isinstance(call.inputs[0], bytes):
            raise MalformedRequest("send one image: with curl, write -F file=@PATH")
        return await embed(request, "image", model, call)

    @router.get("/healthz")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @router.get("/readyz")
    async def readiness() -> dict[str, str]:
        """Ready once the registry has been read. Losing Redis later does not change that."""
        if directory.catalog is None:
            await directory.refresh()
        return {"status": "ok"}

    return router
