"""OpenAI's list of models. KServe's v1 protocol has the same paths, so its fields are included."""

from typing import Any

from fastapi import APIRouter, Request

from batchyard.errors import BrokerUnavailable
from batchyard.gateway.http.headers import read_caller
from batchyard.gateway.http.openapi import for_openai, keyed_route
from batchyard.gateway.protocols.oip.metadata import why_not_ready
from batchyard.gateway.service import InferenceService


def add_routes(router: APIRouter, service: InferenceService) -> None:
    @router.get("/v1/models", **for_openai(keyed_route()))
    async def list_openai_models(request: Request) -> dict[str, Any]:
        """List the names and aliases of the models that the caller may use. KServe reads `models`."""
        models = await service.models.usable_models(read_caller(request.headers.raw))
        return {
            "object": "list",
            "data": [_entry(id) for each in models for id in (each.name, *each.aliases)],
            "models": [each.name for each in models],
        }

    @router.get("/v1/models/{name:path}", **for_openai(keyed_route(404)))
    async def get_openai_model(name: str, request: Request) -> dict[str, Any]:
        """Describe a model. KServe's v1 protocol has the same path, and reads `name` and `ready`."""
        model = await service.models.find(name, read_caller(request.headers.raw), fresh=True)
        try:
            is_ready = not why_not_ready(model, *await service.models.describe([model]))
        except BrokerUnavailable:
            is_ready = False
        return _entry(name) | {"name": name, "ready": is_ready}


def _entry(id: str) -> dict[str, Any]:
    return {"id": id, "object": "model", "created": 0, "owned_by": "batchyard"}
