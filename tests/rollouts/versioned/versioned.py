"""Models whose flaws are set by their options, or by the default parameters, so that an edit brings one in.

An input is `{"n": NUMBER}`, and its answer is `{"n": NUMBER}`. The settings are:

- `offset` is added to the number.
- `fails` makes `predict` raise for the numbers that it divides, and `crashes` makes it end the process.
- `hangs` makes `predict` sleep for an hour.
- `sleeps` is the seconds for which preprocess sleeps, and `step` those between the chunks of a stream.
- `breaks_at` is the chunk before which a stream raises.
- `load_seconds` is how long the model takes to load.
- `answer` replaces every answer.

A negative number is refused by every revision.
"""

import os
import time

import numpy as np

from batchyard import InvalidInput, Model, Processor


class Numbers(Processor):
    def __init__(self, context):
        self.options = context.options

    def preprocess(self, request):
        time.sleep((self.options | request.parameters).get("sleeps", 0))
        number = request.inputs["n"] if isinstance(request.inputs, dict) else len(request.inputs)
        if number < 0:
            raise InvalidInput("the number is negative")
        return {"n": np.array([number])}

    def postprocess(self, request, outputs):
        return (self.options | request.parameters).get("answer", {"n": int(outputs["n"][0])})


class Echo(Model):
    memory_bytes = 2**20

    def __init__(self, context):
        time.sleep(context.options.get("load_seconds", 0))
        self.options = context.options

    def predict(self, batch):
        return [self.run(item) for item in batch]

    def run(self, item):
        settings, number = self.options | dict(item.parameters), int(item["n"][0])
        if "crashes" in settings and number % settings["crashes"] == 0:
            os._exit(1)
        time.sleep(3600 * settings.get("hangs", 0))
        if "fails" in settings and number % settings["fails"] == 0:
            raise RuntimeError("this revision is broken")
        return {"n": item["n"] + settings.get("offset", 0)}


class Counting(Echo):
    """Streams the input's number and the four that follow it."""

    streaming = True

    def predict(self, batch):
        for step in range(5):
            if step == self.options.get("breaks_at"):
                raise RuntimeError("this revision is broken")
            yield [{"n": self.run(item)["n"] + step} for item in batch]
            time.sleep(self.options.get("step", 0))
