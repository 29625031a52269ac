"""A model that does what its input tells it to, so that tests can steer every stage.

An input is a mapping. `{STAGE: ACTION}` acts in that stage, `size` sets the tensor's length, and `say` is
echoed. An action is `raise`, `refuse`, `exit`, or a path: the stage then marks its arrival, and waits there.
"""

import hashlib
import json
import os
import sys
import time
from pathlib import Path

import numpy as np

from batchyard import InvalidInput, Model, Processor, TensorSpec


def act(orders, stage):
    action = orders.get(stage)
    if action == "raise":
        raise RuntimeError(f"{stage} broke")
    if action == "refuse":
        raise InvalidInput(f"{stage} cannot take this")
    if action == "exit":
        sys.exit(3)
    if action:
        Path(f"{action}.reached").touch()
        while not Path(action).exists():
            time.sleep(0.01)


class Steps(Processor):
    def __init__(self, context):
        act(os.environ, "PROBE_WORKER")

    def preprocess(self, request):
        orders = request.inputs
        if isinstance(orders, bytes):
            orders = {"say": hashlib.sha256(orders).hexdigest()}
        elif not isinstance(orders, dict):
            orders = {"say": orders}
        act(orders, "preprocess")
        request.state |= orders
        x = np.arange(orders.get("size", 3), dtype=orders.get("dtype", "float32"))
        return {
            "x": x.reshape(orders.get("shape", -1)),
            "orders": np.array(json.dumps(orders).encode())[None].view("u1"),
        }

    def postprocess(self, request, outputs):
        act(request.state, "postprocess")
        if request.state.get("answer") == "not json":
            return object()
        return {
            "say": request.state.get("say"),
            "sum": outputs["y"].sum(dtype="float64"),
            "parameters": request.parameters,
            **dict(zip(["batch", "pid"], outputs["facts"], strict=True)),
        }


class Scale(Model):
    inputs = (TensorSpec("x", "float32", [-1]), TensorSpec("orders", "uint8", [-1]))

    def __init__(self, context):
        act(context.options, "load")
        self.memory_bytes = np.int64(1024)
        self.factor = context.options.get("factor", 1)

    def predict(self, batch):
        orders = [json.loads(item["orders"].tobytes()) for item in batch]
        for each in orders:
            act(each, "infer")
        return [
            {"y": item["x"] * self.factor, "facts": [len(batch), os.getpid()]}
            for item, each in zip(batch, orders, strict=True)
            if each.get("answer") != "none"
        ]
