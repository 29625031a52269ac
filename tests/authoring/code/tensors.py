"""Models with no processor, and processors that send whatever NumPy can make."""

import numpy as np

from batchyard import InvalidInput, Model, Processor, TensorSpec


class Same(Model):
    def predict(self, batch):
        return [dict(item) for item in batch]


class Affine(Model):
    inputs = (TensorSpec("x", "float32", [-1]), TensorSpec("name", "str", []))
    outputs = (
        TensorSpec("y", "float32", [-1]),
        TensorSpec("greeting", "bytes", []),
        TensorSpec("batch", "int64", []),
    )

    def predict(self, batch):
        if any(item["name"].item() == "nobody" for item in batch):
            raise InvalidInput("nobody may ask")
        return [
            {
                "y": 2 * item["x"] + item.parameters.get("offset", 0),
                "greeting": f"hello {item['name']}",
                "batch": len(batch),
            }
            for item in batch
        ]


class Positive(Model):
    inputs = (TensorSpec("x", "int8", [-1]),)

    def predict(self, batch):
        return [{"y": item["x"][item["x"] > 0]} for item in batch]


class Shout(Model):
    inputs = (TensorSpec("text_input", "str", [1]),)

    def predict(self, batch):
        return [
            {"text_output": [item["text_input"][0].upper() * item.parameters.get("times", 1)]}
            for item in batch
        ]


def assortment(sent):
    return {
        "sent": sent,
        "parts": [sent, b"", b"\0"],
        "words": np.array([["é", "a\0"]], np.dtypes.StringDType()),
        "days": np.array(["2026-12-25"], "datetime64[D]"),
        "waves": np.array(1 + 2j, "complex64"),
        "rows": np.array([(1, [2.5, 3])], [("id", ">i2"), ("at", "<f4", 2)]),
        "none": np.zeros((2, 0, 3), "float16"),
        "strided": np.arange(6000).reshape(60, 100).T[::2],
    }


class Assorted(Processor):
    def preprocess(self, request):
        return assortment(request.inputs)

    def postprocess(self, request, outputs):
        return {name: repr(array.tolist()) for name, array in outputs.items()}


class Echo(Processor):
    def preprocess(self, request):
        request.state["got"] = repr(request.inputs)
        return {}

    def postprocess(self, request, outputs):
        return [3.0, 4.0, 12.0] if request.parameters.get("vector") else request.state["got"]
