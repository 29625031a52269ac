"""Runs a model on a parsed tensor request, for both REST and gRPC."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from msgspec.structs import replace

from batchyard.errors import MalformedRequest
from batchyard.gateway.calls import ModelCall
from batchyard.gateway.protocols.oip import content_types, metadata, outputs, repository, rows
from batchyard.gateway.protocols.oip.outputs import TensorResponse
from batchyard.gateway.protocols.oip.tensors import TensorRequest
from batchyard.gateway.requests import InferenceRequest, InferenceResult, RequestOptions
from batchyard.messages import Priority, ServedModel, Signature

T = TypeVar("T")


async def precheck(call: ModelCall, version: str = "") -> None:
    """Refuse the request before its tensors are parsed, if it would be refused whatever they are."""
    call.context.model_name = repository.without_version(call.context.model_name, call.service, version)
    await call.context.precheck()


async def resolve(call: ModelCall, parameters: dict[str, Any]) -> ServedModel:
    """Take the options out of `parameters`, and return the model once it has a revision."""
    call.context.options = _take_options(call.context.options, parameters)
    return await call.context.precheck_resolved()


async def read_signature(call: ModelCall, model: ServedModel) -> Signature:
    """Return the tensors that a model declares. Any wait for its load is taken off the timeout."""
    context = call.context
    asking = call.service.loader.cached_signature(model, context.caller, context.options)
    return await context.charge_wait(model, asking)


async def fit(call: ModelCall, model: ServedModel, request: TensorRequest) -> TensorRequest:
    """Adapt what MLServer's codecs have made to the inputs that the model declares."""
    if rows.takes_tensors(model) and content_types.are_used(request):
        return content_types.fit(request, await read_signature(call, model))
    return request


async def infer(
    call: ModelCall,
    model: ServedModel,
    request: TensorRequest,
    write: Callable[[InferenceResult, TensorResponse], Awaitable[T]],
) -> T:
    """Split the tensors into items, run them, stack the outputs, and return what `write` makes of those."""
    request = rows.for_model(request, model, await call.context.takes_whole_tensors(model))
    request = await fit(call, model, request)
    settings, is_raw = call.service.settings, model.is_raw

    def split() -> InferenceRequest:
        return rows.split(content_types.decode(request, model, settings), is_raw, settings)

    def gather(result: InferenceResult) -> tuple[TensorResponse, int]:
        """Return the response, and the bytes that its content types have added."""
        plain = outputs.select(request, outputs.stack(request, result, is_raw))
        response = content_types.encode(request, plain, model, settings)
        pairs = zip(response.outputs, plain.outputs, strict=True)
        return response, sum(
            len(part) for new, old in pairs if new.parts is not old.parts for part in new.parts
        )

    async def respond(result: InferenceResult) -> T:
        call.context.reservation.reserve_answers(await call.convert(result, outputs.stacking_bytes))
        response, added_bytes = await call.convert(result, gather)
        call.context.reservation.reserve_answers(added_bytes)
        return await write(result, response)

    return await call.answer(await call.translate(split, rows.growth(request)), respond)


def common_fields(call: ModelCall, request_id: object) -> dict[str, Any]:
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
