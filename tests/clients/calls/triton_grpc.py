"""Calls the gateway with `tritonclient.grpc`, on its default settings."""

import queue

import numpy as np
import tritonclient.grpc as triton
from tritonclient.utils import np_to_triton_dtype


def _inputs(tensors):
    """Build the inputs from each one's name, NumPy dtype and nested lists."""
    arrays = {name: np.array(values, dtype) for name, (dtype, values) in tensors.items()}
    return [
        triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for name, array in arrays.items()
    ]


def _outputs(result):
    arrays = {each.name: result.as_numpy(each.name) for each in result.get_response().outputs}
    return {
        name: [str(array.dtype), (array.astype("S").astype(str) if array.dtype == object else array).tolist()]
        for name, array in arrays.items()
    }


def ask(address, method, *arguments, **options):
    with triton.InferenceServerClient(address) as client:
        return getattr(client, method)(*arguments, **options)


def infer(address, model, tensors, outputs=(), **options):
    wanted = [triton.InferRequestedOutput(name) for name in outputs] or None
    return _outputs(ask(address, "infer", model, _inputs(tensors), outputs=wanted, **options))


def async_infer(address, model, requests):
    with triton.InferenceServerClient(address) as client:
        answers = [queue.SimpleQueue() for _ in requests]
        for tensors, answer in zip(requests, answers, strict=True):
            client.async_infer(
                model, _inputs(tensors), lambda result, error, answer=answer: answer.put(error or result)
            )
        return [_outputs(answer.get()) for answer in answers]


def stream(address, requests, **options):
    """Send each model and its tensors on one stream. Return each error, or id, outputs and final flag."""
    events = []

    def record(result, error):
        if error:
            return events.append(str(error))
        response = result.get_response()
        return events.append(
            [response.id, _outputs(result), response.parameters["triton_final_response"].bool_param]
        )

    with triton.InferenceServerClient(address) as client:
        client.start_stream(record)
        for number, (model, tensors) in enumerate(requests):
            client.async_stream_infer(model, _inputs(tensors), request_id=str(number), **options)
        client.stop_stream()
    return events
