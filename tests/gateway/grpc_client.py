"""A small gRPC client of the Open Inference Protocol, which shows each call's status and metadata."""

import queue
from contextlib import contextmanager

import grpc
import pytest

from batchyard.gateway.grpc.messages import SERVICE, message_class
from batchyard.gateway.grpc.tensors import write_parameters


def text_request(model, *texts, id="", name="text_input", **parameters):
    contents = {"bytes_contents": [text.encode() for text in texts]}
    tensor = {"name": name, "datatype": "BYTES", "shape": [len(texts)], "contents": contents}
    request = message_class("ModelInferRequest")(model_name=model, id=id, inputs=[tensor])
    write_parameters(request, parameters)
    return request


def raw_request(model, nbytes):
    tensor = {"name": "x", "datatype": "UINT8", "shape": [1, nbytes]}
    kind = message_class("ModelInferRequest")
    return kind(model_name=model, inputs=[tensor], raw_input_contents=[bytes(nbytes)])


def failure(call, *arguments, **options):
    """Make a call that must fail, and return the name of its status, Batchyard's code, and the message."""
    with pytest.raises(grpc.RpcError) as raised:
        call(*arguments, **options)
    error = raised.value
    return error.code().name, dict(error.trailing_metadata()).get("batchyard-error-code"), error.details()


class GrpcClient:
    """One connection. `infer` is gRPC's callable, which takes `timeout` and `metadata`, and has `future`."""

    def __init__(self, address):
        options = {"max_receive_message_length": -1, "enable_http_proxy": 0, "use_local_subchannel_pool": 1}
        self.channel = grpc.insecure_channel(
            address, [(f"grpc.{name}", each) for name, each in options.items()]
        )
        self.infer = self._method("ModelInfer", self.channel.unary_unary)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.channel.close()

    def call(self, method, metadata=None, **fields):
        request = message_class(f"{method}Request")(**fields)
        return self._method(method, self.channel.unary_unary)(request, metadata=metadata)

    @contextmanager
    def stream(self, **options):
        """Yield a function that sends a request, or None for the end, and the call with its responses."""
        requests = queue.SimpleQueue()
        call = self._method("ModelStreamInfer", self.channel.stream_stream)(
            iter(requests.get, None), **options
        )
        try:
            yield requests.put, call
        finally:
            requests.put(None)
            call.cancel()

    def _method(self, name, kind):
        def serialize(request):
            return request if isinstance(request, bytes) else request.SerializeToString()

        return kind(f"/{SERVICE}/{name}", serialize, message_class(f"{name}Response").FromString)
