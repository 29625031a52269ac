"""Defines the workloads: the requests that every server gets, and the resource that Batchyard serves."""

import base64
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial

import numpy as np
from numpy.typing import NDArray

from batchyard.resources import specs
from batchyard.system.hardware import has_cuda_driver
from benchmarks import checked_requests, corpus, hub, references, stack
from benchmarks.checkpoints import MINILM, RESNET
from benchmarks.load import CheckedRequest

USUAL_COSINE = 0.999 if has_cuda_driver() else checked_requests.SAME_COSINE
"""How close an embedding must be to the reference. A GPU is allowed more, as it uses half precision."""
BFLOAT16_COSINE, BFLOAT16_SCORE = 0.998, 0.1
"""How far an embedding, or a label's score, may stray in bfloat16 before it counts as a wrong answer."""


@dataclass(frozen=True)
class Workload:
    name: str
    callers: int
    requests: Sequence[CheckedRequest]
    resource: stack.Document
    rate: float | None = None
    """The mean requests a second of an open loop, which then takes the callers' place."""
    env: Mapping[str, str] = field(default_factory=dict)
    """The variables that Batchyard is started with."""

    def with_spec(self, **spec: object) -> "Workload":
        return replace(self, resource=self.resource | {"spec": self.resource["spec"] | spec})

    def in_base64(self) -> "Workload":
        """Return the workload with its files as base64 in JSON, for a server that accepts only JSON."""
        if self.requests[0].content_type == "application/json":
            return self
        requests = [
            checked_requests.of_json(self.name, base64.b64encode(q.body).decode(), q.is_right)
            for q in self.requests
        ]
        return replace(self, requests=requests)


def without_pool(resource: stack.Document) -> stack.Document:
    """Return a model's resource with no pool named, as a new user would write it."""
    assert resource["kind"] == specs.KIND
    return resource | {"spec": {key: value for key, value in resource["spec"].items() if key != "pool"}}


@cache
def vectors() -> NDArray[np.float32]:
    """Return MiniLM's right answer to each text of the corpus."""
    return references.vectors([hub.folder(MINILM)], corpus.texts())[0]


def text(cosine: float = USUAL_COSINE) -> Workload:
    requests = [
        checked_requests.of_text("text", *each, cosine)
        for each in zip(corpus.texts(), vectors(), strict=True)
    ]
    resource = stack.model("text", f"file://{hub.folder(MINILM)}")
    return Workload("text", 64, requests, without_pool(resource))


def image(score: float = checked_requests.SAME_SCORE) -> Workload:
    resource = stack.model("image", f"file://{hub.folder(RESNET)}")
    return Workload("image", 16, checked_requests.large_photos("image", score=score), without_pool(resource))


def echo() -> Workload:
    resource = stack.custom("echo", "Echo", "Length", {}, "echoes")
    return Workload("echo", 64, list(map(for_echo, corpus.texts())), without_pool(resource))


def for_echo(inputs: str | list[str]) -> CheckedRequest:
    """Return a request to the echo, whose right answer is each text's length."""
    lengths = len(inputs) if isinstance(inputs, str) else list(map(len, inputs))
    return checked_requests.of_json("echo", inputs, partial(operator.eq, lengths))


def sleeping(callers: int, replicas: int = 1) -> Workload:
    """Return the echo on a simulated device, which takes 40 ms a batch and 2 ms an item."""
    infer = {"minReplicas": replicas, "maxReplicas": replicas}
    resource = stack.custom("echo", "Sleeper", "Length", {}, "echoes", dedicatedPool={"infer": infer})
    return replace(echo(), callers=callers, resource=without_pool(resource))
