"""Adds each route twice: under `/tei/NAME`, and at the root, where it serves the only model that fits."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import msgspec
from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from msgspec.structs import replace

from batchyard.errors import LoadError, MalformedRequest, Unauthorized, UnknownModel
from batchyard.gateway.http import openapi
from batchyard.gateway.http.call import HttpCall
from batchyard.gateway.http.headers import read_caller
from batchyard.gateway.http.openapi import keyed_route, model_route, open_route
from batchyard.gateway.parsing.limits import request_from_values
from batchyard.gateway.protocols import rerank
from batchyard.gateway.protocols.oip.metadata import why_not_ready
from batchyard.gateway.protocols.tei import abilities, forms, info
from batchyard.gateway.protocols.tei.abilities import Ability
from batchyard.gateway.protocols.tei.base_url import BaseUrlBody
from batchyard.gateway.protocols.tei.forms import TeiForm
from batchyard.gateway.requests import Caller, InferenceRequest, InferenceResult
from batchyard.gateway.service import InferenceService
from batchyard.messages import ServedModel
from batchyard.settings import Settings
from batchyard.tasks.text.modes import INSPECTIONS, MODE, TextMode, TextModelFacts

_FORMS: dict[str, tuple[type[TeiForm], str]] = {
    "/embed": (forms.EmbedForm, "Return each text's vector, of unit length unless `normalize` is false."),
    "/embed_sparse": (forms.EmbedSparseForm, "Return each text's sparse vector, as indices and values."),
    "/embed_all": (forms.EmbedAllForm, "Return a vector for each token of each text."),
    "/similarity": (forms.SimilarityForm, "Return each sentence's cosine similarity to the source."),
    "/predict": (forms.PredictForm, "Return the labels of a text, a pair or a batch, best first."),
    "/tokenize": (forms.TokenizeForm, "Return each text's tokens, with their offsets in bytes."),
    "/decode": (forms.DecodeForm, "Return the text of each list of token ids."),
}
_AT_BASE_URL = (
    "Answer as `/embed`, `/embed_sparse`, `/embed_all`, `/predict` or `/rerank`, as the model needs."
)
_HEALTH = "Succeed, with an empty body, if the model can answer."

_Handler = Callable[[InferenceService, Request, str | None], Awaitable[Response]]
"""Answers a request. It gets the model's name from the URL, or None at the root."""


class _TeiRoute(NamedTuple):
    method: str
    path: str
    handle: _Handler
    description: str
    documented: openapi.Json
    documented_at_root: openapi.Json | None = None


def routes(service: InferenceService) -> APIRouter:
    router = APIRouter(tags=["text-embeddings-inference"])
    for route in _list_routes():
        _add_twice(router, service, route)
    return router


def _list_routes() -> Iterator[_TeiRoute]:
    """Yield the routes. The base URL's own matches any path, so it is the last of each method."""
    for path, (form, description) in _FORMS.items():
        yield _TeiRoute("POST", path, partial(_run_form, form), description, _documented(form))
    for path in ("/invocations", ""):
        yield _TeiRoute("POST", path, _run_base_url, _AT_BASE_URL, _documented(forms.EmbedForm))
    yield _TeiRoute(
        "GET", "/info", _describe, "Describe the model.", keyed_route(404, 413, 415, 422, 500, 504)
    )
    empty = {"response_class": Response}
    for path in ("/health", "/ping", ""):
        yield _TeiRoute(
            "GET", path, _check_health, _HEALTH, keyed_route(404) | empty, open_route(503) | empty
        )


def _documented(form: type[TeiForm]) -> openapi.Json:
    return model_route(openapi.json_body(form, form.example))


def _add_twice(router: APIRouter, service: InferenceService, route: _TeiRoute) -> None:
    async def named(name: str, request: Request) -> Response:
        return await route.handle(service, request, name.rstrip("/"))  # A base URL may end in a slash.

    async def unnamed(request: Request) -> Response:
        return await route.handle(service, request, None)

    name = route.path[1:] or "base_url"
    add = partial(router.add_api_route, methods=[route.method], description=route.description, name=name)
    add("/tei/{name:path}" + route.path, named, **route.documented)
    if (route.method, route.path) != ("GET", ""):  # That is the console.
        add(route.path or "/", unnamed, **route.documented_at_root or route.documented)


async def _run_form(
    form: type[TeiForm], service: InferenceService, request: Request, name: str | None
) -> Response:
    with HttpCall(service, request, name or "") as call:
        await _precheck(service, call, name)
        body = await call.read(form.parse)
        model = await _find_model(service, call, body.model if name is None else name, body.ability())
        return await _answer(call, body, model, service.settings)


async def _run_base_url(service: InferenceService, request: Request, name: str | None) -> Response:
    with HttpCall(service, request, name or "") as call:
        await _precheck(service, call, name)
        sent, settings = await call.read(BaseUrlBody.parse), service.settings
        model = await _find_model(service, call, sent.outline.model if name is None else name, sent.ability())
        if sent.is_for_rerank(model):
            documents = await call.translate(
                lambda: rerank.parse_rerank(sent.body, sent.content_type, settings)
            )
            return await rerank.answer_rerank(call, documents, model, settings)
        body = await call.translate(
            lambda: sent.form_for(model).parse(sent.body, sent.content_type, settings)
        )
        return await _answer(call, body, model, settings)


async def _describe(service: InferenceService, request: Request, name: str | None) -> Response:
    """Ask the stages for the facts that only the checkpoint's files hold, if the model's task can say."""
    with HttpCall(service, request, name or "") as call:
        call.query()
        model = await _find_model(service, call, name, abilities.ANY_JOB)
        abilities.ANY_JOB.require_of(model)
        if not abilities.TOKENIZE.is_had_by(model):
            call.context.close()
            return JSONResponse(info.describe(model, TextModelFacts(), service.settings))

        async def respond(result: InferenceResult) -> Response:
            facts = msgspec.json.decode(result.replies[0].answer, type=TextModelFacts)
            return call.respond(
                [msgspec.json.encode(info.describe(result.model, facts, service.settings))], result
            )

        await call.read(lambda *_: None)  # A hang-up is noticed only once the body has been read.
        return await call.answer(_to_request([""], {MODE: TextMode.DESCRIBE}, service.settings), respond)


async def _check_health(service: InferenceService, request: Request, name: str | None) -> Response:
    """At the root, this needs no key, and reports on the gateway alone unless exactly one model fits."""
    caller = read_caller(request.headers.raw)
    await service.registry.require_readable()
    if name is None:
        with contextlib.suppress(LoadError, MalformedRequest, Unauthorized, UnknownModel):
            name = await _choose_only(service, abilities.ANY_JOB, caller)
    if name is not None:
        model = await service.models.find(name, caller, fresh=True)
        if reason := why_not_ready(model, *await service.models.describe([model])):
            raise LoadError(reason)
    return Response()


async def _precheck(service: InferenceService, call: HttpCall, name: str | None) -> None:
    """Refuse what can be refused before the body is read."""
    call.query()
    if name is None:
        await service.models.require_any_key(call.context.caller)
    else:
        await call.context.precheck()


async def _find_model(
    service: InferenceService, call: HttpCall, name: str | None, ability: Ability
) -> ServedModel:
    context = call.context
    context.model_name = await _choose_only(service, ability, context.caller) if name is None else name
    return await context.precheck_resolved()


async def _choose_only(service: InferenceService, ability: Ability, caller: Caller) -> str:
    advice = "use the base URL /tei/NAME"
    return await service.models.choose_only(ability.is_had_by, ability.verb, ability.noun, caller, advice)


def _to_request(
    items: Sequence[object], parameters: forms.Parameters, settings: Settings
) -> InferenceRequest:
    """Build the request. Its mode is added last, because no caller's parameters may hold one."""
    public = {name: value for name, value in parameters.items() if name != MODE}
    request = request_from_values(items, True, public, settings)
    return replace(request, parameters=parameters, is_inspection=parameters.get(MODE) in INSPECTIONS)


async def _answer(call: HttpCall, body: TeiForm, model: ServedModel, settings: Settings) -> Response:
    def to_request() -> InferenceRequest:
        items = body.items()
        body.ability().require_of(model)
        request = _to_request(items, body.parameters_for(model), settings)
        return replace(request, parameters_for=body.parameters_for)

    async def respond(result: InferenceResult) -> Response:
        headers = {"x-compute-tokens": str(result.tokens)}
        return call.respond(await call.render(result, body.write(result)), result, headers)

    return await call.answer(await call.translate(to_request), respond)
