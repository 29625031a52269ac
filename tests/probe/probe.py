"""A model that does what its input tells it to, so that tests can steer every stage.

An input is a mapping. `{STAGE: ACTION}` performs the action in that stage, `size` sets the tensor's length,
and `say` is echoed. An action is a key of `ACTIONS`, a number of seconds to sleep, or a path. Given a path,
the stage creates `PATH.reached`, and then waits until the path exists.

The model takes these options:

- `load` is an action to perform while loading.
- `factor` multiplies the tensor.
- `memory` is the number of bytes that the model reports. `ballast` is a number that it allocates instead,
  without reporting them.
- `journal` is a file to which the model appends a line for each item that it runs.
- `fits` is the largest batch that does not run out of memory.
- `cramped` names the step, `load` or `predict`, that runs out of memory while a model with `hog` is loaded.
"""

import asyncio
import ctypes
import hashlib
import json
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from batchyard import FatalError, InvalidInput, Model, Processor, TensorSpec


def throw(error):
    raise error


def hold_the_gil(seconds):
    ctypes.PyDLL(None).sleep(seconds)


ACTIONS = {
    "raise": lambda stage: throw(RuntimeError(f"{stage} broke")),
    "refuse": lambda stage: throw(InvalidInput(f"{stage} cannot take this")),
    "exit": lambda _: sys.exit(3),
    "cancel": lambda _: throw(asyncio.CancelledError()),
    "fatal": lambda stage: throw(FatalError(f"{stage} is unsound")),
    "cuda": lambda _: throw(RuntimeError("CUDA error: device-side assert triggered")),
    "kill": lambda _: os.kill(os.getpid(), signal.SIGKILL),
    "crash": lambda _: (resource.setrlimit(resource.RLIMIT_CORE, (0, 0)), ctypes.string_at(0)),
    "spawn": lambda _: subprocess.Popen(["sh", "-c", "sleep 120; true"]),
    "hang": lambda _: hold_the_gil(3600),
    "hog": lambda _: hold_the_gil(8),
}


def act(orders, stage):
    action = orders.get(stage)
    if action in ACTIONS:
        ACTIONS[action](stage)
    elif isinstance(action, float):
        time.sleep(action)
    elif action:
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
        self.options, self.factor = context.options, context.options.get("factor", 1)
        self.allocate("load")
        self.ballast = np.ones(self.options.get("ballast", 0), "u1")
        if not self.ballast.size:
            self.memory_bytes = np.int64(self.options.get("memory", 1024))
        if self.options.get("hog"):
            os.environ["PROBE_HOG"] = "loaded"

    def close(self):
        if self.options.get("hog"):
            del os.environ["PROBE_HOG"]

    def allocate(self, step, items=0):
        is_cramped = self.options.get("cramped") == step and "PROBE_HOG" in os.environ
        if is_cramped or items > self.options.get("fits", items):
            np.empty(2**60, "u1")

    def predict(self, batch):
        self.allocate("predict", len(batch))
        orders = [json.loads(item["orders"].tobytes()) for item in batch]
        if "journal" in self.options:
            with Path(self.options["journal"]).open("a") as journal:
                journal.write("".join(f"{each.get('say')}\n" for each in orders))
        for each in orders:
            act(each, "infer")
        return [
            {"y": item["x"] * self.factor, "facts": [len(batch), os.getpid()]}
            for item, each in zip(batch, orders, strict=True)
            if each.get("answer") != "none"
        ]
