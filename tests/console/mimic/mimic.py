"""Cheap models whose answers have the shapes of the built-in tasks'."""

import hashlib
import time
from pathlib import Path

import numpy as np

from batchyard import InvalidInput, Model, Processor, TensorSpec


class Same(Model):
    def predict(self, batch):
        return [dict(item) for item in batch]


class Mimic(Processor):
    """Answers with the parameter `answer`, or else with what it was sent. Bytes are told by their digest."""

    def preprocess(self, request):
        sent = request.inputs
        request.state["sent"] = (
            {"text": hashlib.sha256(sent).hexdigest()} if isinstance(sent, bytes) else sent
        )
        if "refuse" in request.parameters:
            raise InvalidInput(request.parameters["refuse"])
        return {"x": np.zeros(1)}

    def postprocess(self, request, outputs):
        if labels := request.parameters.get("candidate_labels"):
            return [{"label": label, "score": 1 / len(labels)} for label in labels]
        return request.parameters.get("answer", request.state["sent"])


class Words(Model):
    """Streams a text word by word. At `…` it waits for the file `gate`, and at `!` it fails."""

    streaming = True
    inputs = (TensorSpec("text_input", "str", []),)

    def predict(self, batch):
        (item,) = batch
        for word in item["text_input"].item().split():
            while word == "…" and not Path(item.parameters["gate"]).exists():
                time.sleep(0.01)
                yield [None]
            if word == "!":
                raise RuntimeError("lost for words")
            yield [{"text_output": f"{word} "}]
