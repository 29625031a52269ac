"""The routes of KServe's v1 protocol. Wherever one takes `NAME`, it also takes `NAME/versions/1`."""

from fastapi import APIRouter, Request, Response

from batchyard.errors import MalformedRequest
from batchyard.gateway.http import openapi
from batchyard.gateway.http.call import HttpCall
from batchyard.gateway.protocols.kserve_v1 import instances, predictions
from batchyard.gateway.protocols.kserve_v1.instances import PredictRequest
from batchyard.gateway.protocols.oip import inference
from batchyard.gateway.protocols.oip.outputs import TensorResponse
from batchyard.gateway.requests import InferenceResult
from batchyard.gateway.service import InferenceService
from batchyard.messages import ServedModel

_BODY = openapi.json_body(PredictRequest, {"instances": [[5.1, 3.5, 1.4, 0.2]]})


def routes(service: InferenceService) -> APIRouter:
    router = APIRouter(prefix="/v1/models", tags=["KServe v1"])

    @router.post("/{name:path}:predict", **openapi.model_route(_BODY))
    async def predict_instances(name: str, request: Request) -> Response:
        """Run a model on `instances`, and return one of `predictions` for each."""
        with HttpCall(service, request, name) as call:
            call.query()
            await inference.precheck(call)
            body = await call.read(instances.read)
            model = await call.context.precheck_resolved()
            is_whole = await call.context.takes_whole_tensors(model)
            return await (_predict_whole if is_whole else _predict_items)(call, model, body)

    @router.post("/{name:path}:explain", include_in_schema=False)
    async def explain() -> Response:
        raise MalformedRequest(
            ":explain is not supported: serve the explainer as a custom model, and call its :predict"
        )

    return router


async def _predict_items(call: HttpCall, model: ServedModel, body: PredictRequest) -> Response:
    """Run each instance as an item."""
    request = await call.translate(lambda: instances.as_items(body, model, call.service.settings))

    async def respond(result: InferenceResult) -> Response:
        return call.respond(await call.render(result, predictions.write_items(body, result)), result)

    return await call.answer(request, respond)


async def _predict_whole(call: HttpCall, model: ServedModel, body: PredictRequest) -> Response:
    """Run all the instances as one item of typed tensors, for a model file whose rows affect each other."""
    signature, settings = await inference.read_signature(call, model), call.service.settings
    request = await call.translate(lambda: instances.as_tensors(body, signature, settings))

    async def write(result: InferenceResult, response: TensorResponse) -> Response:
        pieces = predictions.write_tensors(body, response.outputs, settings)
        return call.respond(await call.render(result, pieces), result)

    return await inference.infer(call, model, request, write)
