"""A model that costs little CPU, passes a tensor of a picture's size, and says which pod ran it."""

import os
import time

import numpy as np

from batchyard import Model, Processor


class Picture(Processor):
    def preprocess(self, request):
        return {"pixels": np.full((3, 224, 224), request.inputs, np.float32)}

    def postprocess(self, request, outputs):
        return {"y": outputs["y"].item(), "pod": outputs["pod"].item()}


class Double(Model):
    def __init__(self, context):
        time.sleep(context.options.get("load_seconds", 0))
        self.weights = np.ones(context.options.get("megabytes", 0) * 2**20, np.uint8)

    def predict(self, batch):
        time.sleep(0.04 * len(batch))
        return [
            {"y": item["pixels"].min() + item["pixels"].max(), "pod": os.environ["HOSTNAME"]}
            for item in batch
        ]
