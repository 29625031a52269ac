"""Compares gRPC with binary REST, on requests of one picture-sized tensor (3x224x224, FP32).

One stack serves both in interleaved rounds. Its model returns a few of the values that it was sent, so the
transport's cost is not hidden by a network's, and every answer is checked. Each client sends requests that
were encoded beforehand, and gRPC's sends all of them over one connection, as its users do.
"""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager

import grpc
import msgspec
import numpy as np
import uvloop
from numpy.typing import NDArray

from batchyard.gateway.grpc.messages import SERVICE, message_class
from batchyard.gateway.protocols.oip.tensors import HEADER
from benchmarks import load, servers, stack
from benchmarks.custom.echoes import STRIDE
from benchmarks.scenario import Target, alternating, print_row
from benchmarks.speed import comparison

MODEL, CALLERS, PICTURES = "pictures", 16, 16
TENSOR = {"name": "pixels", "datatype": "FP32", "shape": [1, 3, 224, 224]}

Pictures = Sequence[NDArray[np.float32]]
Send = Callable[[int], Awaitable[bytes]]
"""Sends the picture with this index, and returns the bytes of the output."""


def run(options: comparison.ComparisonOptions) -> list[Target]:
    pictures = list(np.random.default_rng(0).random((PICTURES, 3 * 224 * 224), np.float32))
    resource = stack.custom(MODEL, "Sampler", None, {}, module="echoes")
    grpc_port, seconds = servers.free_port(), min(options.seconds, 6)
    rates: dict[str, list[float]] = {"gRPC": [], "REST": []}
    with stack.serving(stack.pool(), resource, flags=["--grpc-port", str(grpc_port)]) as served:
        served.load(MODEL)
        clients = {"gRPC": (_over_grpc, grpc_port), "REST": (_over_rest, served.port)}
        for number in range(options.rounds):
            for name in alternating(list(clients), number):
                connect, port = clients[name]
                rates[name].append(uvloop.run(_measure(connect(port, pictures), pictures, seconds)))
            print_row(
                f"round {number + 1}", "  ".join(f"{name} {each[-1]:,.0f}/s" for name, each in rates.items())
            )
    ratio, measured = comparison.median_ratio(rates["gRPC"], rates["REST"])
    return [Target("pictures as tensors, rate of gRPC / binary REST", measured, "at least 0.8", ratio >= 0.8)]


async def _measure(client: AbstractAsyncContextManager[Send], pictures: Pictures, seconds: float) -> float:
    """Return the requests a second of a closed loop of callers, after a warm-up."""
    expected, indices = [each[::STRIDE].tobytes() for each in pictures], itertools.cycle(range(len(pictures)))
    start, count = time.perf_counter() + comparison.WARM_SECONDS, 0

    async def call(send: Send) -> None:
        nonlocal count
        while time.perf_counter() < start + seconds:
            if await send(index := next(indices)) != expected[index]:
                raise load.BenchmarkError(f"{MODEL} gave a wrong answer")
            count += start <= time.perf_counter() <= start + seconds

    async with client as send, asyncio.TaskGroup() as group:
        for _ in range(CALLERS):
            group.create_task(call(send))
    return count / seconds


@asynccontextmanager
async def _over_grpc(port: int, pictures: Pictures) -> AsyncIterator[Send]:
    kind, parse = message_class("ModelInferRequest"), message_class("ModelInferResponse").FromString
    messages = [
        kind(model_name=MODEL, inputs=[TENSOR], raw_input_contents=[each.tobytes()]).SerializeToString()
        for each in pictures
    ]
    async with grpc.aio.insecure_channel(
        f"{load.LOOPBACK}:{port}", [("grpc.enable_http_proxy", 0)]
    ) as channel:
        infer = channel.unary_unary(f"/{SERVICE}/ModelInfer", response_deserializer=parse)

        async def send(index: int) -> bytes:
            return bytes((await infer(messages[index])).raw_output_contents[0])

        yield send


@asynccontextmanager
async def _over_rest(port: int, pictures: Pictures) -> AsyncIterator[Send]:
    tensor = TENSOR | {"parameters": {"binary_data_size": pictures[0].nbytes}}
    json = msgspec.json.encode({"inputs": [tensor], "parameters": {"binary_data_output": True}})
    bodies, headers = [json + each.tobytes() for each in pictures], {HEADER: str(len(json))}
    async with load.connect(port) as session:

        async def send(index: int) -> bytes:
            async with session.post(
                f"/v2/models/{MODEL}/infer", data=bodies[index], headers=headers
            ) as reply:
                reply.raise_for_status()
                return (await reply.read())[int(reply.headers[HEADER]) :]

        yield send
