"""The routes. Each is a thin translation onto the calls, the orders or the directory."""

import asyncio
from collections.abc import Collection

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel

from batchyard.errors import BatchyardError
from batchyard.gateway.http import openapi
from batchyard.gateway.http.openapi import keyed_route, model_route, open_route, order_route
from batchyard.gateway.models.loading import LoadController
from batchyard.gateway.models.resolver import ModelInfo, ModelResolver
from batchyard.gateway.protocols.native import Calls, query
from batchyard.gateway.requests import RequestOptions


class ModelList(BaseModel):
    models: list[ModelInfo]


class Embedding(BaseModel):
    vector: list[float]


class Unhealthy(BatchyardError):
    status = 503
    code = "unhealthy"


def routes(
    directory: ModelResolver, calls: Calls, orders: LoadController, loops: Collection[asyncio.Task[None]]
) -> APIRouter:
    """`calls.Shortcut` reaches the three that run a model sooner. They are here for /docs and for 405."""
    router = APIRouter()

    async def order(request: Request, name: str, verb: str) -> Response | ModelInfo:
        query(request.scope["query_string"])
        if f"{name}/{verb}" in await directory.latest():  # an alias may end in that word
            return await calls.predict(f"{name}/{verb}", request)
        return await orders.carry_out(name, RequestOptions.read(request.headers.raw), load=verb == "load")

    @router.post("/models/{name:path}/load", response_model=ModelInfo, **order_route())
    async def load(name: str, request: Request) -> Response | ModelInfo:
        """Loads a model ahead of its requests, and answers when it is ready for them."""
        return await order(request, name, "load")

    @router.post("/models/{name:path}/unload", response_model=ModelInfo, **order_route(409))
    async def unload(name: str, request: Request) -> Response | ModelInfo:
        """Evicts a model once its running batches have ended. Its next request loads it again."""
        return await order(request, name, "unload")

    @router.post(
        "/models/{name:path}",
        **openapi.streaming(model_route(openapi.JSON | openapi.MEDIA | openapi.UPLOADS)),
    )
    async def predict(name: str, request: Request) -> Response:
        """Runs a model. A list of inputs gets a list of answers, in order."""
        return await calls.predict(name, request)

    @router.get("/models", **keyed_route())
    async def list_models(request: Request) -> ModelList:
        """Those that the caller's key reaches."""
        return ModelList(
            models=await directory.describe(
                await directory.reachable(RequestOptions.key_of(request.headers.raw))
            )
        )

    @router.get("/models/{name:path}", **keyed_route(404))
    async def get_model(name: str, request: Request) -> ModelInfo:
        model, _ = await directory.find(name, RequestOptions.key_of(request.headers.raw), fresh=True)
        return (await directory.describe([model]))[0]

    @router.post("/embed-text", response_model=Embedding, **model_route(None, text=True, model=False))
    async def embed_text(request: Request) -> Response:
        """A vector of unit length. `model` may be left out when only one model embeds text."""
        return await calls.embed_text(request)

    @router.post(
        "/embed-image",
        response_model=Embedding,
        **model_route(openapi.ONE_UPLOAD | openapi.MEDIA, model=False),
    )
    async def embed_image(request: Request) -> Response:
        """A vector of unit length. `model` may be left out when only one model embeds images."""
        return await calls.embed_image(request)

    @router.get("/healthz", **open_route(503, meaning_of_503="One of the gateway's loops has ended"))
    async def health() -> dict[str, str]:
        """Fails only when a restart would help, and so not because Redis is away."""
        if ended := [loop.get_name() for loop in loops if loop.done()]:
            raise Unhealthy(f"the gateway has stopped {' and '.join(ended)}: its log has the cause")
        return {"status": "ok"}

    @router.get("/readyz", **open_route(503, meaning_of_503="The list of models has not been read yet"))
    async def readiness() -> dict[str, str]:
        """Ready once the registry has been read. Losing Redis later does not change that."""
        if directory.catalog is None:
            await directory.refresh()
        return {"status": "ok"}

    return router
