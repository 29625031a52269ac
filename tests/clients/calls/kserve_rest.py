"""Calls KServe's REST client, whose default protocol is v1."""

import numpy as np
from kserve import InferenceRESTClient, InferInput, InferRequest, RESTConfig
from kserve.protocol.infer_type import RequestedOutput
from kserve.utils.numpy_codec import from_np_dtype


async def call(method, url, *arguments, protocol=None, **options):
    async with InferenceRESTClient(protocol and RESTConfig(protocol=protocol)) as client:
        return await getattr(client, method)(url, *arguments, **options)


async def infer_v2(url, model, arrays, output, binary, parameters=None):
    """Send `arrays`, which maps each name to a dtype and values, and return the values of one output."""
    inputs = []
    for name, (dtype, values) in arrays.items():
        array = np.array(values, dtype)
        inputs.append(InferInput(name, list(array.shape), from_np_dtype(array.dtype)))
        inputs[-1].set_data_from_numpy(array, binary_data=binary)
    outputs = [RequestedOutput(output, parameters={"binary_data": binary})]
    request = InferRequest(model, inputs, parameters=parameters, request_outputs=outputs)
    response = await call("infer", url, request, model, protocol="v2")
    return response.outputs[0].as_numpy().tolist()
