"""A model that doubles a number, and whose process crashes on a negative one."""

import os

import numpy as np

from batchyard import Model, Processor


class Number(Processor):
    def preprocess(self, request):
        return {"x": np.array([request.inputs], np.int64)}

    def postprocess(self, request, outputs):
        return {"y": outputs["y"].item(), "process": outputs["process"].item()}


class Fragile(Model):
    def predict(self, batch):
        if any(item["x"].item() < 0 for item in batch):
            os._exit(1)
        return [{"y": item["x"] * 2, "process": np.array([os.getpid()])} for item in batch]
