"""Defines a model whose answer depends on every byte of its tensors, and which sleeps instead of working.

It takes these options:

- `salt` makes one model's answers differ from another's.
- `step` is the seconds that an item takes in preprocess, and again in postprocess.
- `batch` is the seconds that a batch takes in infer, and `item` is added for each of its items.
- `journal` is a file. Each process appends "WHAT PID ITEMS" to it when its number of running items changes.
"""

import hashlib
import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchyard import Context, Model, Processor, Request

TENSOR_BYTES = 8192
"""The size of each tensor. It is too large to travel inside a message, so it uses shared memory."""


def number_of(inputs: int | bytes) -> int:
    return inputs if isinstance(inputs, int) else int.from_bytes(inputs[:4])


def expand(inputs: int | bytes) -> NDArray[np.uint8]:
    return np.frombuffer(hashlib.shake_128(repr(inputs).encode()).digest(TENSOR_BYTES), np.uint8)


def mix(x: NDArray[np.uint8], salt: int) -> NDArray[np.uint8]:
    return x[::-1] ^ np.uint8(salt)


def summarize(number: int, y: NDArray[np.uint8]) -> dict[str, Any]:
    return {"number": number, "digest": hashlib.sha256(y.tobytes()).hexdigest()[:16]}


class SimulatedWork:
    """Sleeps in place of work, and records in the journal when it starts and stops."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._journal = options.get("journal")
        self._log("loaded", 0)

    def run(self, stage: str, items: int, seconds: float) -> None:
        self._log(stage, items)
        if seconds:
            time.sleep(seconds)
        self._log(stage, 0)

    def _log(self, what: str, items: int) -> None:
        if self._journal:
            file = os.open(self._journal, os.O_WRONLY | os.O_APPEND)
            # The line is written in one call, so that a kill cannot cut it short.
            os.write(file, f"{what} {os.getpid()} {items}\n".encode())
            os.close(file)


class Digest(Processor):
    def __init__(self, context: Context) -> None:
        self._work, self._seconds = SimulatedWork(context.options), context.options.get("step", 0)

    def preprocess(self, request: Request) -> Mapping[str, Any]:
        self._work.run("preprocess", 1, self._seconds)
        request.state["number"] = number_of(request.inputs)
        return {"x": expand(request.inputs)}

    def postprocess(self, request: Request, outputs: Mapping[str, Any]) -> dict[str, Any]:
        self._work.run("postprocess", 1, self._seconds)
        return summarize(request.state["number"], outputs["y"])


class Mix(Model):
    def __init__(self, context: Context) -> None:
        self._work, self._options = SimulatedWork(context.options), context.options

    def predict(self, batch: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
        self._work.run("infer", len(batch), self._options["batch"] + self._options["item"] * len(batch))
        return [{"y": mix(item["x"], self._options["salt"])} for item in batch]
