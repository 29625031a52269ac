"""Sends the check's single requests, whose answers or errors are then examined."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx

from benchmarks.load import BenchmarkError
from benchmarks.scenario import Target
from benchmarks.stack import Endpoint

PATIENCE_SECONDS = 120


def post(server: Endpoint, model: str, inputs: object, **parameters: object) -> httpx.Response:
    """Send bytes as the whole body, and anything else as JSON."""
    url = f"http://127.0.0.1:{server.port}/models/{model}"
    with httpx.Client(timeout=PATIENCE_SECONDS, trust_env=False, verify=False) as client:
        if isinstance(inputs, bytes):
            return client.post(url, content=inputs)
        return client.post(url, json={"inputs": inputs, "parameters": parameters})


def answer(server: Endpoint, model: str, inputs: object, **parameters: object) -> Any:
    reply = post(server, model, inputs, **parameters)
    if reply.status_code != 200:
        raise BenchmarkError(f"{model} answered {describe(reply)}")
    return reply.json()


def answers(server: Endpoint, model: str, inputs: Iterable[object], **parameters: object) -> list[Any]:
    """Send a request for each input, all at once, so that they share batches."""
    with ThreadPoolExecutor(32) as callers:
        return list(callers.map(lambda each: answer(server, model, each, **parameters), inputs))


def describe(reply: httpx.Response) -> str:
    return f"{reply.status_code} {reply.text[:200]}"


def run_checks(checks: Iterable[Callable[..., list[Target]]], *arguments: object) -> list[Target]:
    """Run checks that share a stack. One that raises misses its target, and the others still run."""
    targets = []
    for check in checks:
        try:
            targets += check(*arguments)
        except Exception as error:
            targets.append(Target(check.__name__, f"{error!r:.400}", "a run to its end", met=False))
    return targets
