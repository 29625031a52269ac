"""Every way to run a model, behind one interface, so that the same cases can run on all of them.

A protocol's `send` starts a request, and yields a function that waits for its `Refusal`. Leaving the block
hangs up.
"""

import json
from collections.abc import Callable
from contextlib import contextmanager
from typing import NamedTuple

import grpc
import httpx

from tests.gateway.grpc_client import GrpcClient, text_request
from tests.gateway.harness import request

DENSE, SPARSE, RANKING = "feature-extraction", "sparse-embedding", "text-ranking"
LABELS, SPEECH, IMAGES = "text-classification", "automatic-speech-recognition", "image-feature-extraction"
TASKS = DENSE, SPARSE, RANKING, LABELS, SPEECH, IMAGES


class Refusal(NamedTuple):
    code: str
    message: str
    says_when_to_retry: bool
    revision: str | None
    status: int | str | None
    """The HTTP or gRPC status. An error in the middle of a gRPC stream has none."""


class HttpProtocol(NamedTuple):
    path: str
    """The route as the OpenAPI description has it."""
    task: str
    body: Callable[[str], dict]
    query: str = ""

    @contextmanager
    def send(self, gateway, model, text, headers):
        target = self.path + self.query
        fields = self.body(text) | ({} if "{name}" in target else {"model": model})
        if file := fields.pop("file", None):
            built = httpx.Request("POST", "http://here", data=fields, files={"file": ("a.wav", file)})
            body, headers = built.read(), headers | {"content-type": built.headers["content-type"]}
        else:
            body = json.dumps(fields).encode()
        lines = [f"{name}: {value}" for name, value in headers.items()]
        with gateway.connect(request(body, target.format(name=model), *lines)) as connection:
            yield lambda: _from_http(connection.response())


class GrpcProtocol(NamedTuple):
    path: str
    task: str = DENSE

    @contextmanager
    def send(self, gateway, model, text, headers):
        message, metadata = text_request(model, text), tuple(headers.items())
        with GrpcClient(gateway.grpc_address) as client:
            if self.path == "ModelInfer":
                call = client.infer.future(message, metadata=metadata)
                yield lambda: _from_status(call.exception())
                call.cancel()
            else:
                with client.stream(metadata=metadata) as (put, call):
                    put(message)
                    yield lambda: _from_stream(call)


def _from_http(response):
    body = response.json()
    error = body["error"] if isinstance(body["error"], dict) else body | {"message": body["error"]}
    return _refusal(error["code"], error["message"], response.headers, response.status_code)


def _from_status(error):
    fields = dict(error.trailing_metadata())
    return _refusal(fields["batchyard-error-code"], error.details(), fields, error.code().name)


def _from_stream(call):
    try:
        response = next(call)
    except grpc.RpcError as error:
        return _from_status(error)
    fields = {name: each.string_param for name, each in response.infer_response.parameters.items()}
    return _refusal(fields["batchyard-error-code"], response.error_message, fields, None)


def _refusal(code, message, headers, status):
    return Refusal(code, message, "retry-after" in headers, headers.get("batchyard-revision"), status)


def _tensor(text):
    return {"inputs": [{"name": "input", "datatype": "BYTES", "shape": [1], "data": [text]}]}


def _rows(task, body, *paths):
    return [HttpProtocol(path, task, body) for path in paths]


def _tei(task, body, *paths):
    return _rows(task, body, *(each or "/" for each in paths), *(f"/tei/{{name}}{each}" for each in paths))


PROTOCOLS = [
    *_rows(DENSE, lambda text: {"inputs": text}, "/models/{name}"),
    HttpProtocol("/embed-image", IMAGES, lambda text: {"file": text}, "?model={name}"),
    *_rows(DENSE, lambda text: {"input": text}, "/v1/embeddings", "/embeddings", "/infinity/embeddings"),
    *_rows(DENSE, lambda text: {"input": text}, "/tei/{name}/v1/embeddings", "/tei/{name}/embeddings"),
    *_rows(SPEECH, lambda text: {"file": text}, "/v1/audio/transcriptions", "/v1/audio/translations"),
    *_rows(DENSE, lambda text: {"texts": [text]}, "/v1/embed", "/v2/embed"),
    *_rows(RANKING, lambda text: {"query": "a", "documents": [text]}, "/v1/rerank", "/v2/rerank"),
    *_rows(RANKING, lambda text: {"query": "a", "documents": [text]}, "/infinity/rerank"),
    *_tei(RANKING, lambda text: {"query": "a", "texts": [text]}, "/rerank"),
    *_tei(DENSE, lambda text: {"inputs": text}, "", "/invocations", "/embed", "/embed_all", "/tokenize"),
    *_tei(SPARSE, lambda text: {"inputs": text}, "/embed_sparse"),
    *_tei(LABELS, lambda text: {"inputs": text}, "/predict"),
    *_tei(DENSE, lambda text: {"inputs": {"source_sentence": "a", "sentences": [text]}}, "/similarity"),
    *_tei(DENSE, lambda text: {"ids": [1] * len(text)}, "/decode"),
    *_rows(DENSE, lambda text: {"instances": [text]}, "/v1/models/{name}:predict"),
    *_rows(DENSE, _tensor, "/v2/models/{name}/infer"),
    *_rows(DENSE, lambda text: {"text_input": text}, "/v2/models/{name}/generate"),
    *_rows(DENSE, lambda text: {"text_input": text}, "/v2/models/{name}/generate_stream"),
    GrpcProtocol("ModelInfer"),
    GrpcProtocol("ModelStreamInfer"),
]
