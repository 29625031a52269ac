"""A model that costs no CPU, and whose preprocess stage is as slow as the caller asks."""

import os
import time

import numpy as np

from batchyard import Model, Processor


class Slow(Processor):
    def preprocess(self, request):
        time.sleep(request.parameters.get("seconds", 0))
        request.state["worker"] = os.environ["HOSTNAME"]
        return {"x": np.array([request.inputs], np.float32)}

    def postprocess(self, request, outputs):
        return {"y": outputs["y"].item(), "worker": request.state["worker"]}


class Scale(Model):
    def predict(self, batch):
        return [{"y": item["x"] * self.context.options["factor"]} for item in batch]
