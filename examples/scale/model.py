"""Shows the smallest useful custom model, which multiplies a string of numbers."""

import numpy as np

from batchyard import InvalidInput, Model, Processor, TensorSpec


class Numbers(Processor):
    def preprocess(self, request):
        try:
            numbers = np.array(request.inputs.split(), np.float32)
        except (AttributeError, ValueError):
            raise InvalidInput('send a string of numbers, such as "1 2 3"') from None
        if not isinstance(request.parameters.get("offset", 0), int | float):
            raise InvalidInput("offset must be a number")
        request.state["sent"] = request.inputs
        return {"x": numbers}

    def postprocess(self, request, outputs):
        return {"sent": request.state["sent"], "y": outputs["y"].tolist()}


class Scale(Model):
    inputs = (TensorSpec("x", "float32", [-1]),)
    outputs = (TensorSpec("y", "float32", [-1]),)

    def __init__(self, context):
        self.factor = context.options.get("factor", 2)

    def predict(self, batch):
        return [{"y": item["x"] * self.factor + item.parameters.get("offset", 0)} for item in batch]
