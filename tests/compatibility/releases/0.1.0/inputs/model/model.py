"""Custom models as an author wrote them for this release, with every name that `batchyard` exports."""

import numpy as np

from batchyard import Context, FatalError, InvalidInput, Item, Model, Processor, Request, TensorSpec


class Numbers(Processor):
    def preprocess(self, request: Request):
        if not isinstance(request.inputs, str | bytes):
            raise InvalidInput("send a string of numbers")
        numbers = np.array(request.inputs.split(), np.float32)
        request.state["count"] = len(numbers)
        return {"x": np.tile(numbers, request.parameters.get("repeat", 1))}

    def postprocess(self, request: Request, outputs):
        return {"y": outputs["y"][: request.state["count"]].tolist()}


class Scale(Model):
    inputs = (TensorSpec("x", "float32", [-1]),)
    outputs = (TensorSpec(name="y", dtype="float32", shape=[-1]),)

    def __init__(self, context: Context):
        if context.device != "cpu" or not (context.path / "model.py").exists():
            raise FatalError("the context is wrong")
        self.factor = context.options.get("factor", 1)

    def predict(self, batch: list[Item]):
        return [{"y": item["x"] * self.factor + item.parameters.get("offset", 0)} for item in batch]


class Words(Numbers):
    def postprocess(self, request, outputs):
        return {"text_output": f"{outputs['y']:.0f} "}


class OneByOne(Model):
    streaming = True

    def predict(self, batch):
        for step in range(max(len(item["x"]) for item in batch)):
            chunks = [None if item.ended else {"y": item["x"][step]} for item in batch]
            for item in batch:
                if step == len(item["x"]) - 1:
                    item.end()
            yield chunks
