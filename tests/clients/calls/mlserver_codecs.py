"""Encodes requests and decodes responses with MLServer's codecs, as its manual tells a client to.

An `address` is a URL for REST, or `HOST:PORT` for gRPC.
"""

import json
from datetime import datetime
from urllib.error import HTTPError
from urllib.request import urlopen

import grpc
import numpy as np
import pandas as pd
from mlserver import codecs
from mlserver.grpc.converters import ModelInferRequestConverter, ModelInferResponseConverter
from mlserver.grpc.dataplane_pb2_grpc import GRPCInferenceServiceStub
from mlserver.types import InferenceRequest, InferenceResponse, Parameters, RequestOutput

INPUT_CODECS = {
    "np": (codecs.NumpyCodec, lambda values: np.array(values, "float32")),
    "str": (codecs.StringCodec, list),
    "base64": (codecs.Base64Codec, lambda values: list(map(bytes.fromhex, values))),
    "datetime": (codecs.DatetimeCodec, lambda values: list(map(datetime.fromisoformat, values))),
}
REQUEST_CODECS = {
    "np": (codecs.NumpyRequestCodec, INPUT_CODECS["np"][1]),
    "str": (codecs.StringRequestCodec, list),
    "pd": (codecs.PandasCodec, lambda columns: _frame(columns)),
    "pd of objects": (codecs.PandasCodec, lambda columns: pd.DataFrame(columns, dtype=object)),
}


def infer(address, model, codec, values, decoder, outputs=None):
    """Send `values` through a request codec, and return what another makes of the response."""
    codec, convert = REQUEST_CODECS[codec]
    request = codec.encode_request(convert(values), use_bytes=not address.startswith("http"))
    return _plain(REQUEST_CODECS[decoder][0].decode_response(_send(address, model, request, outputs)))


def infer_by_input(address, model, inputs, outputs):
    """Encode each input and decode each output with its own codec. Bytes come and go as hexadecimal."""
    encoded = [
        INPUT_CODECS[codec][0].encode_input(
            name, INPUT_CODECS[codec][1](values), use_bytes=not address.startswith("http")
        )
        for name, (codec, values) in inputs.items()
    ]
    response = _send(address, model, InferenceRequest(inputs=encoded), outputs)
    return {
        each.name: _plain(INPUT_CODECS[each.parameters.content_type][0].decode_output(each))
        for each in response.outputs
    }


def _frame(columns):
    """Build a frame whose texts are objects, because the codec does not know pandas 3's dtype for them."""
    with pd.option_context("future.infer_string", False):
        return pd.DataFrame(columns)


def _send(address, model, request, outputs):
    if outputs:
        request.outputs = [
            RequestOutput(name=name, parameters=Parameters(content_type=kind))
            for name, kind in outputs.items()
        ]
    return (_send_rest if address.startswith("http") else _send_grpc)(address, model, request)


def _send_grpc(address, model, request):
    with grpc.insecure_channel(address) as channel:
        message = ModelInferRequestConverter.from_types(request, model_name=model)
        return ModelInferResponseConverter.to_types(GRPCInferenceServiceStub(channel).ModelInfer(message))


def _send_rest(address, model, request):
    body = json.dumps(request.model_dump()).encode()
    try:
        with urlopen(f"{address}/v2/models/{model}/infer", body, timeout=300) as response:
            return InferenceResponse.model_validate_json(response.read())
    except HTTPError as error:
        raise RuntimeError(f"{error.code} {json.load(error)['error']}") from None


def _plain(value):
    if isinstance(value, pd.DataFrame):
        return {name: _plain(column.tolist()) for name, column in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, datetime):
        return value.isoformat()
    return value.hex() if isinstance(value, bytes) else value
