"""A model that answers with what it was sent. Unlike the probe model, it never obeys its input.

A text that starts with `cut` counts as truncated. The option `answer` replaces the echo, and the option
`pad` makes the answer a string of that length.
"""

import hashlib

import numpy as np

from batchyard import Model, Processor
from batchyard.messages import TRUNCATED


class Echo(Processor):
    def __init__(self, context):
        self.options = context.options

    def preprocess(self, request):
        sent = request.inputs
        request.state["sent"] = hashlib.sha256(sent).hexdigest() if isinstance(sent, bytes) else sent
        if isinstance(sent, str) and sent.startswith("cut"):
            request.state[TRUNCATED] = True
        return {"x": np.zeros(1, "float32")}

    def postprocess(self, request, outputs):
        if "pad" in self.options:
            return "a" * self.options["pad"]
        return self.options.get("answer", {"sent": request.state["sent"], "parameters": request.parameters})


class Same(Model):
    def __init__(self, context):
        pass

    def predict(self, batch):
        return [{"x": item["x"]} for item in batch]
