"""What every server is asked, and how Batchyard is told to serve it."""

import base64
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

from batchyard.hardware import has_cuda_driver
from batchyard.resources import specs
from benchmarks import hub, questions, references, stack, workload
from benchmarks.load import Question

PHOTO = 1280, 960


@dataclass(frozen=True)
class Workload:
    name: str
    callers: int
    questions: Sequence[Question]
    resource: stack.Document

    def with_spec(self, **spec: object) -> "Workload":
        return replace(self, resource=self.resource | {"spec": self.resource["spec"] | spec})

    def in_base64(self) -> "Workload":
        """For a server that takes only JSON."""
        if self.questions[0].content_type == "application/json":
            return self
        asked = [
            questions.of_json(self.name, base64.b64encode(q.body).decode(), q.is_right)
            for q in self.questions
        ]
        return replace(self, questions=asked)


def on_its_own(resource: stack.Document) -> stack.Document:
    """As a first YAML has it: with no pool named."""
    assert resource["kind"] == specs.KIND
    return resource | {"spec": {key: value for key, value in resource["spec"].items() if key != "pool"}}


@cache
def vectors() -> Sequence:
    return references.vectors([hub.folder(workload.MODEL)], workload.texts())[0]


def text(cosine: float = 0.999 if has_cuda_driver() else questions.SAME_COSINE) -> Workload:
    asked = [
        questions.of_text("text", *each, cosine) for each in zip(workload.texts(), vectors(), strict=True)
    ]
    return Workload(
        "text", 64, asked, on_its_own(stack.model("text", f"file://{hub.folder(workload.MODEL)}"))
    )


def image() -> Workload:
    photos, folder = questions.photos(PHOTO, 90, questions.SUBJECTS), hub.folder(workload.IMAGE_MODEL)
    asked = [
        Question("image", photo, partial(questions.ranks_first, best), "image/jpeg")
        for photo, best in zip(photos, references.best_labels(folder, photos), strict=True)
    ]
    return Workload("image", 16, asked, on_its_own(stack.model("image", f"file://{folder}")))


def echo() -> Workload:
    asked = [questions.of_json("echo", each, partial(operator.eq, len(each))) for each in workload.texts()]
    return Workload("echo", 64, asked, on_its_own(stack.custom("echo", "Echo", "Length", {}, "echoes")))


def sleeping(callers: int, replicas: int = 1) -> Workload:
    """The echo, on a device that takes 40 ms a batch and 2 ms an item."""
    infer = {"minReplicas": replicas, "maxReplicas": replicas}
    resource = stack.custom("echo", "Sleeper", "Length", {}, "echoes", dedicatedPool={"infer": infer})
    return replace(echo(), callers=callers, resource=on_its_own(resource))
