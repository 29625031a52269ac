"""Calls the gateway with KServe's `InferenceGRPCClient`, on its default settings."""

import numpy as np
from kserve import InferenceGRPCClient, InferInput, InferRequest


async def infer(address, model, datatype, values, dtype=None):
    """Send a NumPy array of `dtype`, which goes as raw contents, or else a list, which goes as typed ones."""
    data = np.array(values, dtype) if dtype else values
    request = InferRequest(model, [InferInput("x", list(np.shape(values)), datatype, data)], request_id="7")
    async with InferenceGRPCClient(address) as client:
        response = await client.infer(request)
    (output,) = response.outputs
    array = output.as_numpy()
    return [response.id, output.datatype, (array.astype(str) if array.dtype == object else array).tolist()]


async def health(address, model):
    async with InferenceGRPCClient(address) as client:
        return [
            await client.is_server_live(),
            await client.is_server_ready(),
            await client.is_model_ready(model),
        ]
