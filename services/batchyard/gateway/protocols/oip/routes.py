"""The routes of the Open Inference Protocol, which Triton's and KServe's clients speak."""

import importlib.metadata
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response

from batchyard.errors import LoadError, MalformedRequest, UnknownModel
from batchyard.gateway.http import openapi
from batchyard.gateway.http.call import Desk, Visit
from batchyard.gateway.http.openapi import keyed_route, model_route, open_route, order_route
from batchyard.gateway.http.responses import EventFormat
from batchyard.gateway.models.loading import LoadController
from batchyard.gateway.parsing import bodies
from batchyard.gateway.protocols.native import query
from batchyard.gateway.protocols.oip import generation, metadata, rows, tensors
from batchyard.gateway.requests import RequestOptions
from batchyard.messages import Priority, ServedModel, Signature
from batchyard.settings import Settings

_EXTENSIONS = ["binary_tensor_data", "generate", "model_configuration", "model_repository", "parameters"]
_EXAMPLE = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [0.5, 1]}]}


class RepositoryRequest(msgspec.Struct, forbid_unknown_fields=True):
    ready: bool = False
    parameters: dict[str, Any] | None = None


_repository_requests = msgspec.json.Decoder(RepositoryRequest)


def routes(desk: Desk, orders: LoadController) -> APIRouter:
    """Wherever a model is named, `NAME/versions/1` will do too."""
    router = APIRouter(prefix="/v2", tags=["Open Inference Protocol"])
    _add_calls(router, desk)
    _add_metadata(router, desk, orders)
    _add_repository(router, desk, orders)
    return router


def _add_calls(router: APIRouter, desk: Desk) -> None:
    settings = desk.settings
    route = model_route(openapi.json_body(tensors.InferRequest, _EXAMPLE) | openapi.MEDIA)
    route["responses"][200]["content"] = openapi.MEDIA

    @router.post("/models/{name:path}/infer", **route)
    async def infer(name: str, request: Request) -> Response:
        """The first dimension of each tensor counts items."""
        with Visit(desk, request, name) as visit:
            query(request.scope["query_string"])
            name = _unversioned(name, desk)
            await visit.expect(name)
            asked = await visit.read(partial(tensors.read, request.headers.get(tensors.HEADER)))
            visit.terms = _with_parameters(visit.terms, asked.parameters)
            is_raw = (await visit.expect_checked(name)).is_raw
            parsed = await visit.translate(lambda: rows.as_call(asked, is_raw, settings), rows.growth(asked))
            answer = await visit.run(name, parsed)
            outputs = await visit.render(answer, lambda: rows.stack(asked, answer, is_raw))
            write = partial(tensors.write, asked, outputs, _head(name, asked.id), settings)
            body, headers = await visit.render(answer, write)
            return visit.respond(body, answer, headers)

    async def prompt(visit: Visit, name: str) -> tuple[bodies.Parsed, dict[str, Any]]:
        await visit.expect(name)
        asked = await visit.read(generation.read)
        visit.terms = _with_parameters(visit.terms, asked.parameters)
        is_raw = (await visit.expect_checked(name)).is_raw
        parsed = await visit.translate(lambda: generation.as_call(asked, is_raw, settings))
        return parsed, _head(name, asked.id)

    @router.post("/models/{name:path}/generate", **model_route(generation.BODY))
    async def generate(name: str, request: Request) -> Response:
        """Text in, and all of the text out."""
        with Visit(desk, request, name) as visit:
            query(request.scope["query_string"])
            name = _unversioned(name, desk)
            parsed, head = await prompt(visit, name)
            answer = await visit.run(name, parsed)
            return visit.respond(
                await visit.render(answer, lambda: generation.write_whole(head, *answer.replies)), answer
            )

    @router.post("/models/{name:path}/generate_stream", **openapi.streaming(model_route(generation.BODY)))
    async def generate_stream(name: str, request: Request) -> Response:
        """The same as server-sent events. A late failure is an event with `error`."""
        with Visit(desk, request, name) as visit:
            query(request.scope["query_string"])
            name = _unversioned(name, desk)
            parsed, head = await prompt(visit, name)
            return await visit.stream(name, parsed, EventFormat(partial(generation.write_chunk, head)))


def _add_metadata(router: APIRouter, desk: Desk, orders: LoadController) -> None:
    directory = desk.directory

    async def signed(name: str, request: Request) -> tuple[ServedModel, Signature]:
        terms = RequestOptions.read(request.headers.raw)
        model = await directory.checked(name, terms)
        declared = await orders.signature(name, terms) if model.is_custom else Signature()
        return model, metadata.as_seen(model, declared)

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

    @router.get("/health/ready", **open_route(503, meaning_of_503="The list of models has not been read yet"))
    async def ready() -> dict[str, bool]:
        if directory.catalog is None:
            await directory.refresh()
        return {"live": True, "ready": True}

    @router.get("/models/{name:path}/ready", **keyed_route(404))
    async def model_ready(name: str, request: Request) -> dict[str, Any]:
        """Whether it takes requests. A model that is loaded on demand does so while it is cold."""
        name = _unversioned(name, desk)
        model, _ = await directory.find(name, RequestOptions.key_of(request.headers.raw), fresh=True)
        if why := metadata.why_not_ready(model, *await directory.describe([model])):
            raise LoadError(why)
        return {"name": name, "ready": True}

    @router.get("/models/{name:path}/config", **keyed_route(404, 504))
    async def model_configuration(name: str, request: Request) -> dict[str, Any]:
        name = _unversioned(name, desk)
        model, signature = await signed(name, request)
        assert model.revision
        return metadata.configuration(name, model.revision.max_batch, signature)

    @router.get("/models/{name:path}", **keyed_route(404, 504))
    async def model_metadata(name: str, request: Request) -> dict[str, Any]:
        """A custom model is loaded for this, since only it knows its tensors."""
        name = _unversioned(name, desk)
        _, signature = await signed(name, request)
        return metadata.describe(name, signature)


def _add_repository(router: APIRouter, desk: Desk, orders: LoadController) -> None:
    async def read(request: Request) -> tuple[RepositoryRequest, RequestOptions]:
        query(request.scope["query_string"])
        with Visit(desk, request, None) as visit:
            await desk.directory.require_some_key(visit.terms)
            asked = await visit.read(_read_repository_request)
            visit.close()
        return asked, visit.terms

    @router.post("/repository/index", **keyed_route(413, 415))
    async def index(request: Request) -> list[dict[str, Any]]:
        """With `{"ready": true}`, only those that are loaded."""
        asked, terms = await read(request)
        infos = await desk.directory.describe(await desk.directory.reachable(terms))
        return [metadata.index_entry(each) for each in infos if each.state == "loaded" or not asked.ready]

    @router.post("/repository/models/{name:path}/load", **order_route(413, 415))
    async def load_from_repository(name: str, request: Request) -> dict[str, Any]:
        _, terms = await read(request)
        return metadata.index_entry(await orders.carry_out(_unversioned(name, desk), terms, load=True))

    @router.post("/repository/models/{name:path}/unload", **order_route(409, 413, 415))
    async def unload_to_repository(name: str, request: Request) -> dict[str, Any]:
        _, terms = await read(request)
        return metadata.index_entry(await orders.carry_out(_unversioned(name, desk), terms, load=False))


def _read_repository_request(body: bytes, content_type: str, settings: Settings) -> RepositoryRequest:
    asked = bodies.read_fields(body or b"{}", content_type, _repository_requests, "send {}", settings)
    if given := (asked.parameters or {}).keys() - {"unload_dependents"}:
        raise MalformedRequest(
            f"the parameter {min(given)[:80]!r} is not supported: a model's resource declares it"
        )
    return asked


def _unversioned(path: str, desk: Desk) -> str:
    """The name in `NAME/versions/1`, unless all of that is some model's alias."""
    name, mark, version = path.rpartition("/versions/")
    if not mark or (desk.directory.catalog and path in desk.directory.catalog):
        return path
    if version != metadata.VERSION:
        raise UnknownModel(f"there is no version {version[:80]!r}: every model has only {metadata.VERSION}")
    return name


def _head(name: str, id: object) -> dict[str, Any]:
    return {"model_name": name, "model_version": metadata.VERSION} | ({} if id is None else {"id": id})


def _with_parameters(terms: RequestOptions, parameters: dict[str, Any]) -> RequestOptions:
    """Takes Triton's `priority` and `timeout` out of them. 0 means that one is not set."""
    priority, microseconds = (parameters.pop(name, 0) for name in ("priority", "timeout"))
    if not all(type(each) is int and 0 <= each < 2**64 for each in (priority, microseconds)):
        raise MalformedRequest(
            "the parameters 'priority' and 'timeout' (in microseconds) must be whole numbers"
        )
    if priority:
        terms = replace(terms, priority=Priority(min(priority - 1, Priority.LOW)))
    return replace(terms, timeout=min(terms.timeout, microseconds / 1e6)) if microseconds else terms
