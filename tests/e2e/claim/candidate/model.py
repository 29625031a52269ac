"""A model that doubles a number. With the option `fails_every`, it raises for each multiple of that."""

import numpy as np

from batchyard import Model, Processor


class Number(Processor):
    def preprocess(self, request):
        return {"x": np.array([request.inputs], np.int64)}

    def postprocess(self, request, outputs):
        return {"y": outputs["y"].item()}


class Double(Model):
    def __init__(self, context):
        self.fails_every = context.options.get("fails_every")

    def predict(self, batch):
        if self.fails_every and any(item["x"].item() % self.fails_every == 0 for item in batch):
            raise RuntimeError("this version is broken")
        return [{"y": 2 * item["x"]} for item in batch]
